//! The termination message, kept current, since a pod that is OOM-killed has no time to write one.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use tiphys_model::exec::Report;
use tiphys_model::pool::Parting;

use crate::pod;

pub struct PartingFile {
    file: File,
    /// Of what was last written.
    length: Cell<usize>,
}

impl PartingFile {
    pub fn open() -> Result<Self> {
        let path = pod::termination_log();
        let file = File::options().read(true).write(true).create(true).truncate(true).open(&path);
        Ok(Self { file: file.with_context(|| format!("opening {}", path.display()))?, length: 0.into() })
    }

    /// In one write that covers the last, so that a kill leaves either of the two whole.
    pub fn write(&self, parting: Parting) -> Result<()> {
        let mut message =
            Report { parting: Some(parting.into()), ..Report::default() }.to_message().into_bytes();
        message.resize(message.len().max(self.length.get()), b' ');
        self.length.set(message.len());
        self.file.write_all_at(&message, 0).context("writing the termination message")?;
        // An item may have left a longer one.
        if self.file.metadata()?.len() > message.len() as u64 {
            self.file.set_len(message.len() as u64)?;
        }
        Ok(())
    }

    /// What an item has put in its place.
    pub fn foreign_message(&self) -> Option<String> {
        let mut bytes = [0; 4096];
        let count = self.file.read_at(&mut bytes, 0).ok()?;
        let text = String::from_utf8_lossy(&bytes[..count]);
        let own = if Report::is_message(&text) { text.get(self.length.get()..)? } else { &text };
        Some(own.trim().to_owned()).filter(|message| !message.is_empty())
    }
}
