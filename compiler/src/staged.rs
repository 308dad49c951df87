//! Writes files so that nobody sees half of one.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// A file's new contents, written under another name. Dropping it leaves the old file as it was.
#[must_use]
pub struct Staged(Option<(NamedTempFile, PathBuf)>);

impl Staged {
    /// Does all the work that a full disk or a missing folder can stop.
    pub fn new(path: &Path, bytes: &[u8]) -> io::Result<Staged> {
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|file| !file.is_file()) {
            // A device or a pipe, such as standard output, must not be replaced.
            return fs::write(path, bytes).map(|()| Staged(None));
        }
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let folder = path.parent().filter(|name| !name.as_os_str().is_empty());
        // Unlike a plain temporary file, this one gets the permissions of any new file.
        let mut file = tempfile::Builder::new()
            .make_in(folder.unwrap_or(Path::new(".")), |name| {
                fs::File::create_new(name)
            })?;
        file.as_file_mut().write_all(bytes)?;
        if let Some(existing) = existing {
            file.as_file().set_permissions(existing.permissions())?;
        }
        Ok(Staged(Some((file, path))))
    }

    /// Puts the file in its place.
    pub fn commit(self) -> io::Result<()> {
        match self.0 {
            Some((file, path)) => file
                .persist(path)
                .map(drop)
                .map_err(|refused| refused.error),
            None => Ok(()),
        }
    }
}

/// Writes a whole file. On failure an existing file is left as it was.
pub fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    Staged::new(path, bytes)?.commit()
}
