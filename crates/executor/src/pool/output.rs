//! What an item prints. It goes to the pod's log, with the item's mark on each line, and to the item's files.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;

use tiphys_model::exec;
use tiphys_model::pool::{LOG_TAIL_BYTES, log_mark};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::watch;

use crate::command::{Copies, LINGER, MAX_PIPE_BYTES};

/// A longer line is broken, so that the lines of items that run at once stay apart.
const MAX_LINE_BYTES: usize = 16 << 10;

pub struct Output {
    mark: String,
    copies: Copies,
    tail: RefCell<VecDeque<u8>>,
}

impl Output {
    pub fn new(node_id: &str, copies: Copies) -> Self {
        Self { mark: log_mark(node_id), copies, tail: RefCell::default() }
    }

    /// A line of the executor's own.
    pub fn say(&self, message: &str) {
        let line = format!("tiphys: {message}\n");
        _ = self.keep(line.as_bytes(), None);
        self.print(&mut line.into_bytes(), true, &mut io::stderr());
    }

    pub fn tail(&self) -> String {
        String::from_utf8_lossy(self.tail.borrow_mut().make_contiguous()).into_owned()
    }

    /// Reads both streams to their ends, or until a little after the command's. Says whether the copies are whole.
    pub async fn follow(
        &self,
        stdout: impl AsyncRead + AsFd + Unpin,
        stderr: impl AsyncRead + AsFd + Unpin,
        has_ended: watch::Receiver<bool>,
    ) -> io::Result<()> {
        let out = self.copy(stdout, io::stdout(), self.copies.result.as_ref(), has_ended.clone());
        let (out, err) = tokio::join!(out, self.copy(stderr, io::stderr(), None, has_ended));
        out.and(err)
    }

    async fn copy(
        &self,
        mut source: impl AsyncRead + AsFd + Unpin,
        mut log: impl Write,
        result: Option<&File>,
        mut has_ended: watch::Receiver<bool>,
    ) -> io::Result<()> {
        let mut lingered = std::pin::pin!(async {
            _ = has_ended.wait_for(|ended| *ended).await;
            tokio::time::sleep(LINGER).await;
        });
        let (mut chunk, mut unprinted) = (Vec::with_capacity(MAX_LINE_BYTES), Vec::new());
        let (mut total, mut copied, mut is_last) = (0, Ok(()), false);
        while !is_last {
            chunk.clear();
            tokio::select! {
                biased;
                () = &mut lingered => {
                    // All that the command wrote is in the pipe by now, however slow the log has been.
                    chunk.resize(MAX_PIPE_BYTES, 0);
                    let count = nix::unistd::read(&source, &mut chunk).unwrap_or(0);
                    chunk.truncate(count);
                    is_last = true;
                }
                count = source.read_buf(&mut chunk) => is_last = count? == 0,
            }
            // Enough past the limit to show that it was passed, even without a trailing newline.
            let result = if total <= exec::MAX_OUTPUT_BYTES + 1 { result } else { None };
            copied = copied.and(self.keep(&chunk, result));
            total += chunk.len();
            unprinted.extend_from_slice(&chunk);
            self.print(&mut unprinted, is_last, &mut log);
        }
        copied
    }

    fn keep(&self, chunk: &[u8], result: Option<&File>) -> io::Result<()> {
        let mut tail = self.tail.borrow_mut();
        tail.extend(&chunk[chunk.len().saturating_sub(LOG_TAIL_BYTES)..]);
        let excess = tail.len().saturating_sub(LOG_TAIL_BYTES);
        tail.drain(..excess);
        result.into_iter().chain(&self.copies.logs).try_for_each(|mut file| file.write_all(chunk))
    }

    /// Takes the whole lines off `text`, and the rest too if it `is_last`.
    fn print(&self, text: &mut Vec<u8>, is_last: bool, log: &mut impl Write) {
        let (mut marked, mut rest) = (Vec::new(), text.as_slice());
        while !rest.is_empty() {
            let (line, after) = match rest.iter().take(MAX_LINE_BYTES).position(|byte| *byte == b'\n') {
                Some(end) => (&rest[..end], &rest[end + 1..]),
                None if rest.len() > MAX_LINE_BYTES => {
                    let starts_letter = |at: &usize| rest[*at] & 0xC0 != 0x80;
                    rest.split_at(
                        (MAX_LINE_BYTES - 3..=MAX_LINE_BYTES).rfind(starts_letter).unwrap_or(MAX_LINE_BYTES),
                    )
                }
                None if is_last => (rest, &[][..]),
                None => break,
            };
            marked.extend([self.mark.as_bytes(), line, b"\n"].into_iter().flatten());
            rest = after;
        }
        text.drain(..text.len() - rest.len());
        // The item must not fail because the log does.
        _ = log.write_all(&marked);
    }
}
