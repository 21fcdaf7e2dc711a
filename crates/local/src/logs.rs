//! Reads what local containers wrote.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::{StreamExt, stream};
use tiphys_cluster::{Error, Kind, LogOptions, Logs, Result};
use tiphys_model::exec::MAIN_CONTAINER;

use crate::files::{Key, trouble, valid_name};
use crate::{Files, StateDir, pods};

const CHUNK: u64 = 64 << 10;
const FOLLOW_PAUSE: Duration = Duration::from_millis(100);

pub(crate) fn file(folder: &Path, container: &str) -> PathBuf {
    folder.join(format!("{container}.log"))
}

/// The last lines that a pod's main container wrote, cut to a size that suits a terminal.
pub fn log_tail(state: &StateDir, namespace: &str, pod: &str, lines: usize) -> Option<String> {
    const MOST: u64 = 4096;
    let mut log = File::open(file(&state.logs(namespace, pod), MAIN_CONTAINER)).ok()?;
    let start = start_of_tail(&log, lines).ok()?.max(log.metadata().ok()?.len().saturating_sub(MOST));
    log.seek(SeekFrom::Start(start)).ok()?;
    let mut tail = Vec::new();
    log.take(MOST).read_to_end(&mut tail).ok()?;
    Some(String::from_utf8_lossy(&tail).into_owned())
}

/// Lines have no times on disk, so `timestamps` and the two `since` options do nothing.
pub(crate) async fn stream(
    state: &StateDir,
    namespace: &str,
    pod: &str,
    options: LogOptions,
) -> Result<Logs> {
    let key = Key::new(Kind::Pod, namespace, pod)?;
    let container = valid_name("container name", options.container.as_deref().unwrap_or(MAIN_CONTAINER))?;
    let path = file(&state.logs(namespace, pod), container);
    let open = || {
        let mut log = File::open(&path)?;
        if let Some(lines) = options.tail_lines.and_then(|lines| usize::try_from(lines).ok()) {
            log.seek(SeekFrom::Start(start_of_tail(&log, lines)?))?;
        }
        Ok(log.take(options.limit_bytes.and_then(|limit| limit.try_into().ok()).unwrap_or(u64::MAX)))
    };
    let log = open().map_err(|cause: io::Error| match cause.kind() {
        io::ErrorKind::NotFound => Error::NotFound(format!("pod {pod:?} has no log of {container:?}")),
        _ => trouble(&path, cause),
    })?;
    let reader = Reader { log, path, files: Files::new(state), key, follow: options.follow };
    let chunks = stream::try_unfold(reader, |mut reader| async {
        Ok(reader.next().await?.map(|chunk| (chunk.into(), reader)))
    });
    Ok(chunks.boxed())
}

struct Reader {
    log: io::Take<File>,
    path: PathBuf,
    files: Files,
    key: Key,
    follow: bool,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            let mut chunk = Vec::new();
            (&mut self.log)
                .take(CHUNK)
                .read_to_end(&mut chunk)
                .map_err(|cause| trouble(&self.path, cause))?;
            if !chunk.is_empty() {
                return Ok(Some(chunk));
            }
            if !self.follow || self.log.limit() == 0 {
                return Ok(None);
            }
            // Once the pod has ended there is one more read, for what it wrote last.
            let pod = self.files.find(&self.key)?;
            self.follow = pod.is_some_and(|pod| pods::view(&pod).is_ok_and(|pod| !pod.has_ended()));
            tokio::time::sleep(FOLLOW_PAUSE).await;
        }
    }
}

fn start_of_tail(log: &File, lines: usize) -> io::Result<u64> {
    let length = log.metadata()?.len();
    if lines == 0 {
        return Ok(length);
    }
    // The last byte is skipped: a line break there starts no line.
    let (mut end, mut wanted) = (length.saturating_sub(1), lines);
    while end > 0 {
        let start = end.saturating_sub(CHUNK);
        let mut chunk = vec![0; (end - start) as usize];
        log.read_exact_at(&mut chunk, start)?;
        for (index, _) in chunk.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
            wanted -= 1;
            if wanted == 0 {
                return Ok(start + index as u64 + 1);
            }
        }
        end = start;
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_tail_counts_lines_with_or_without_a_final_break() {
        for (text, lines, start) in [("a\nb\nc\n", 2, 2), ("a\nb\nc", 1, 4), ("a\n", 5, 0), ("", 1, 0)] {
            let mut log = tempfile::tempfile().unwrap();
            log.write_all(text.as_bytes()).unwrap();
            assert_eq!(start_of_tail(&log, lines).unwrap(), start, "{text:?}");
        }
    }
}
