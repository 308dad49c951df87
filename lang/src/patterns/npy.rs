//! NumPy's `.npy`. Only "zero or not" is asked of an element, so no number is decoded.

use attnc_ir::PatternData;

use super::{from_entries, side};
use crate::wording::{count, excerpt};

pub const MAGIC: &[u8] = b"\x93NUMPY";

/// Reads what follows [`MAGIC`].
pub fn read(bytes: &[u8]) -> Result<PatternData, String> {
    const DAMAGED: &str = "its `.npy` header is damaged";
    let (length, rest) = match *bytes {
        [1, _, a, b, ref rest @ ..] => (u32::from_le_bytes([a, b, 0, 0]), rest),
        [2 | 3, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]), rest),
        [version @ (4..), ..] => {
            return Err(format!(
                "it is version {version} of `.npy`, and 1 to 3 are known"
            ));
        }
        _ => return Err(DAMAGED.to_owned()),
    };
    let (header, data) = rest.split_at_checked(length as usize).ok_or(DAMAGED)?;
    let header = String::from_utf8_lossy(header).replace('"', "'");
    let field = |key: &str| {
        let after = header.split_once(&format!("'{key}'"))?.1;
        Some(after.trim_start().strip_prefix(':')?.trim_start())
    };
    let mask = value_bits(field("descr").ok_or(DAMAGED)?)?;
    let by_columns = field("fortran_order").ok_or(DAMAGED)?.starts_with("True");
    let shape = field("shape").and_then(tuple).ok_or(DAMAGED)?;
    let [rows, columns] = shape[..] else {
        return Err(format!(
            "the array has {}, {shape:?}, and a pattern has 2",
            count(shape.len(), "axis")
        ));
    };
    let sides = (side(rows)?, side(columns)?);
    let needed = rows * columns * mask.len();
    if data.len() != needed {
        return Err(format!(
            "a {rows} by {columns} array needs {needed} bytes, and the file holds {}",
            data.len()
        ));
    }
    let steps = if by_columns { [1, rows] } else { [columns, 1] };
    Ok(from_entries(sides.0, sides.1, |row, column| {
        let at = (row as usize * steps[0] + column as usize * steps[1]) * mask.len();
        mask.iter()
            .zip(&data[at..])
            .any(|(mask, byte)| mask & byte != 0)
    })?)
}

fn tuple(text: &str) -> Option<Vec<usize>> {
    let inside = text.strip_prefix('(')?.split_once(')')?.0;
    // Python 2 wrote an `L` after each number.
    let numbers = inside
        .split(',')
        .map(|number| number.trim().trim_end_matches('L'));
    (numbers.filter(|number| !number.is_empty()))
        .map(|number| number.parse().ok())
        .collect()
}

/// For each byte of an element, the bits that make it other than zero: all but a float's sign.
fn value_bits(descr: &str) -> Result<Vec<u8>, String> {
    const ADVICE: &str = "save `array.astype(bool)`";
    let Some((name, _)) = descr
        .strip_prefix('\'')
        .and_then(|rest| rest.split_once('\''))
    else {
        return Err("its elements are records, not numbers".to_owned());
    };
    let code = name.trim_start_matches(['<', '>', '|', '=']);
    let (kind, size) = code.split_at_checked(1).unwrap_or_default();
    let float = |bytes: usize| {
        let mut mask = vec![0xff; bytes];
        mask[if name.starts_with('>') { 0 } else { bytes - 1 }] = 0x7f;
        mask
    };
    match (kind, size.parse()) {
        ("b" | "i" | "u", Ok(bytes @ (1 | 2 | 4 | 8))) => Ok(vec![0xff; bytes]),
        ("f", Ok(bytes @ (2 | 4 | 8))) => Ok(float(bytes)),
        ("c", Ok(bytes @ (8 | 16))) => Ok(float(bytes / 2).repeat(2)),
        ("f" | "c", Ok(12 | 16 | 24 | 32)) => Err(format!(
            "it holds long doubles, whose bits differ between machines; {ADVICE}"
        )),
        _ => Err(format!(
            "its element type, `{}`, is not a NumPy number; {ADVICE}",
            excerpt(name)
        )),
    }
}
