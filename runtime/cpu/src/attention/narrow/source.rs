//! Reads keys or values: in place, unless their rows end within a vector.

use attnc_ir::DType;

use super::lines::Lines;
use super::order::Order;
use super::{MOST_KEYS, kernels};
use crate::Level;
use crate::attention::keys::Located;
use crate::attention::operands::Operand;
use crate::attention::schedule::Task;
use crate::attention::stage;
use crate::buffer::Buffer;

#[derive(Clone)]
pub(super) struct Source {
    /// That of the queries or results that go with its lines.
    pub order: Order,
    /// The bytes of a line.
    pub bytes: usize,
    staged: Buffer,
}

impl Source {
    pub fn new(dtype: DType, depth: usize, level: Level) -> Source {
        let room = depth.next_multiple_of(level.lanes());
        let dtype = if room == depth { dtype } else { DType::F32 };
        Source {
            order: Order {
                level,
                room,
                unzipped: kernels::unzips(dtype),
            },
            bytes: room * dtype.bytes(),
            staged: Buffer::new(if room == depth { 0 } else { MOST_KEYS * room }),
        }
    }

    /// Calls `read` with the number and the lines of each of a task's heads.
    #[inline(always)]
    pub fn for_each_head<'a>(
        &mut self,
        (operand, stored): (&'a Operand, &mut Lines<'a>),
        task: &Task,
        at: &mut Located,
        mut read: impl FnMut(usize, &Lines),
    ) {
        let room = self.order.room;
        for head in 0..task.heads() {
            at.set_head(task.kv_head + head);
            if self.staged.is_empty() {
                stored.point(operand, at);
                read(head, stored);
            } else {
                stage::widened(self.order.level, operand, at, &mut self.staged, room);
                read(head, &Lines::staged(&self.staged[..at.keys() * room], room));
            }
        }
        at.set_head(task.kv_head);
    }
}
