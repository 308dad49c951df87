//! A command's files appear together, once it has succeeded.

use std::fs;
use std::io::ErrorKind;
use std::path::{self, Path, PathBuf};

use attnc_compiler::internal::Staged;

use crate::failure::{Result, cannot, wrong_call};

#[derive(Default)]
pub struct Outputs {
    /// What the command reads, and what it has staged.
    taken: Vec<PathBuf>,
    staged: Vec<(PathBuf, Staged)>,
}

impl Outputs {
    /// No output may replace one of `sources`.
    pub fn sparing(sources: &[impl AsRef<Path>]) -> Outputs {
        Outputs {
            taken: sources.iter().map(|path| resolved(path.as_ref())).collect(),
            staged: Vec::new(),
        }
    }

    pub fn add(&mut self, path: &Path, bytes: impl AsRef<[u8]>) -> Result {
        let is_device = fs::metadata(path).is_ok_and(|file| !file.is_file());
        if !is_device && self.taken.contains(&resolved(path)) {
            wrong_call!(
                "this command already uses `{}`: give the output another name",
                path.display()
            );
        }
        let staged = Staged::new(path, bytes.as_ref()).map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => "its folder does not exist".to_owned(),
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => cause.kind().to_string(),
            _ => cause.to_string(),
        });
        let staged = staged.map_err(cannot("write", path))?;
        self.taken.push(resolved(path));
        self.staged.push((path.to_owned(), staged));
        Ok(())
    }

    pub fn commit(self) -> Result {
        (self.staged.into_iter())
            .try_for_each(|(path, staged)| staged.commit().map_err(cannot("write", &path)))
    }
}

fn resolved(path: &Path) -> PathBuf {
    let whole = fs::canonicalize(path).or_else(|_| path::absolute(path));
    whole.unwrap_or_else(|_| path.to_owned())
}
