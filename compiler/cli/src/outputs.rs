//! A command's files appear together, once it has succeeded.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{self, Path, PathBuf};

use attnc_compiler::internal::Staged;

use crate::failure::{Failure, Result, cannot, wrong_call};

/// Nothing touches the disk before [`Outputs::commit`], so an interrupted run leaves no trace.
#[derive(Default)]
pub struct Outputs {
    /// What the command reads, and what it will write.
    taken: Vec<PathBuf>,
    pending: Vec<(PathBuf, Vec<u8>)>,
}

impl Outputs {
    /// No output may replace one of `sources`.
    pub fn sparing(sources: &[impl AsRef<Path>]) -> Outputs {
        Outputs {
            taken: sources.iter().map(|path| resolved(path.as_ref())).collect(),
            pending: Vec::new(),
        }
    }

    /// Refuses a name that cannot work. Long work calls this first, so as not to be wasted.
    pub fn vet(&self, path: &Path) -> Result {
        let (existing, whole) = (fs::metadata(path).ok(), resolved(path));
        if existing.as_ref().is_some_and(|file| file.is_dir()) {
            return Err(cannot("write", path)("it is a folder"));
        }
        if !whole.parent().is_some_and(Path::is_dir) {
            return Err(cannot("write", path)("its folder does not exist"));
        }
        let is_device = existing.is_some_and(|file| !file.is_file());
        if !is_device && self.taken.contains(&whole) {
            wrong_call!(
                "this command already uses `{}`: give the output another name",
                path.display()
            );
        }
        Ok(())
    }

    pub fn add(&mut self, path: &Path, bytes: impl Into<Vec<u8>>) -> Result {
        self.vet(path)?;
        self.taken.push(resolved(path));
        self.pending.push((path.to_owned(), bytes.into()));
        Ok(())
    }

    /// Every file is written in full, under another name, before any takes its place.
    pub fn commit(self) -> Result {
        let mut staged = Vec::new();
        for (path, bytes) in &self.pending {
            staged.push(Staged::new(path, bytes).map_err(unwritable(path))?);
        }
        (staged.into_iter().zip(&self.pending))
            .try_for_each(|(staged, (path, _))| staged.commit().map_err(unwritable(path)))
    }
}

/// The cause's own text would name the temporary file.
fn unwritable(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |cause| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            cannot("write", path)(cause.kind())
        }
        _ => cannot("write", path)(cause),
    }
}

fn resolved(path: &Path) -> PathBuf {
    let whole = fs::canonicalize(path).or_else(|_| path::absolute(path));
    whole.unwrap_or_else(|_| path.to_owned())
}
