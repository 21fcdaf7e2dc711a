//! What an item prints. It goes to the pod's log, with the item's mark on each line, and to the item's files.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;

use tiphys_model::pool::{LOG_TAIL_BYTES, log_mark};
use tokio::io::AsyncRead;
use tokio::sync::watch;

use crate::command::{self, Copies};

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
        source: impl AsyncRead + AsFd + Unpin,
        mut log: impl Write,
        result: Option<&File>,
        has_ended: watch::Receiver<bool>,
    ) -> io::Result<()> {
        let (mut unprinted, mut copied) = (Vec::new(), Ok(()));
        let copy = async |chunk: &[u8], result: Option<&File>| {
            let kept = self.keep(chunk, result);
            if copied.is_ok() {
                copied = kept;
            }
            unprinted.extend_from_slice(chunk);
            self.print(&mut unprinted, false, &mut log);
        };
        command::drain(source, result, has_ended, copy).await?;
        self.print(&mut unprinted, true, &mut log);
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
