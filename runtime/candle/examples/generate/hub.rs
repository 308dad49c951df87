//! Finds a model's files.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use hf_hub::HFClientSync;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{ProgressBar, ProgressStyle};

/// The file `name` of `model`, which is a folder or a name on the hub. Downloads are kept.
pub fn file(model: &str, name: &str) -> Result<PathBuf> {
    let folder = Path::new(model);
    if folder.is_dir() {
        let path = folder.join(name);
        ensure!(path.is_file(), "the folder `{model}` has no {name}");
        return Ok(path);
    }
    let is_name = |part: &str| part.starts_with(char::is_alphanumeric) && !part.contains('/');
    let repository = match model.split_once('/') {
        Some((owner, rest)) if is_name(owner) && is_name(rest) => {
            HFClientSync::new()?.model(owner, rest)
        }
        _ => bail!("`{model}` is neither a folder nor a model's name, such as `owner/model`"),
    };
    let request = || repository.download_file().filename(name);
    if let Ok(kept) = request().local_files_only(true).send() {
        return Ok(kept);
    }
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}")?;
    let bar = ProgressBar::no_length()
        .with_style(style)
        .with_message(name.to_owned());
    let path = request().progress(Bar(bar.clone())).send();
    bar.finish_and_clear();
    path.map_err(|error| {
        anyhow!("`{model}` is not a folder, and the model hub did not give its {name}: {error}")
    })
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else {
            return;
        };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files
                    .iter()
                    .for_each(|file| self.0.set_position(file.bytes_completed));
            }
            DownloadEvent::AggregateProgress {
                bytes_completed, ..
            } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => {}
        }
    }
}
