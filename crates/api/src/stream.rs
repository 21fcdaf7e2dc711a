//! Streamed responses, in the two framings that Argo's clients read.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header::{ACCEPT, CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderName};
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt};

/// Shorter than the idle timeouts of common proxies.
const HEARTBEAT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// Server-sent events, as far as the argo CLI understands them: it parses every line of more than
    /// six bytes from the seventh on, so there are no ids, and a heartbeat is a bare colon.
    Events,
    /// One JSON object a line. Hera parses the body whole, so there are no heartbeats.
    Lines,
}

impl Framing {
    pub fn wanted_by(headers: &HeaderMap) -> Self {
        let accept = headers.get(ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();
        if accept.contains("text/event-stream") { Self::Events } else { Self::Lines }
    }

    /// What comes before and after the JSON of each frame.
    pub fn edges(self) -> (&'static str, &'static str) {
        match self {
            Self::Events => ("data: ", "\n\n"),
            Self::Lines => ("", "\n"),
        }
    }

    /// Returns when a stream that has sent nothing since this call must show that it is alive.
    pub async fn heartbeat(self) -> Bytes {
        match self {
            Self::Events => tokio::time::sleep(HEARTBEAT).await,
            Self::Lines => std::future::pending().await,
        }
        ":\n\n".into()
    }

    pub fn respond(self, chunks: impl Stream<Item = Bytes> + Send + 'static) -> Response {
        let content_type = match self {
            Self::Events => "text/event-stream",
            Self::Lines => "application/json",
        };
        let headers = [
            (CONTENT_TYPE, content_type),
            (CACHE_CONTROL, "no-store"),
            // Or nginx holds frames back until its buffer is full.
            (HeaderName::from_static("x-accel-buffering"), "no"),
        ];
        (headers, Body::from_stream(chunks.map(Ok::<_, Infallible>))).into_response()
    }
}

/// Cuts bytes into lines. A line that outgrows the limit is passed on in pieces, to bound memory.
#[derive(Debug)]
pub struct LineBuffer {
    pending: Vec<u8>,
    limit: usize,
}

impl LineBuffer {
    pub fn new(limit: usize) -> Self {
        Self { pending: Vec::new(), limit }
    }

    /// The bytes of the line that has not ended yet.
    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    /// The lines that `bytes` completes, without their endings.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<String> {
        let mut lines = Vec::new();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.pending.extend_from_slice(piece);
            if piece.ends_with(b"\n") || self.pending.len() >= self.limit {
                lines.extend(self.finish());
            }
        }
        lines
    }

    /// The last line, if it had no ending.
    pub fn finish(&mut self) -> Option<String> {
        let bytes = std::mem::take(&mut self.pending);
        let line = bytes.strip_suffix(b"\n").unwrap_or(&bytes);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        (!bytes.is_empty()).then(|| String::from_utf8_lossy(line).into_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_survive_any_chunking() {
        let text = "é one\r\n\ntwo\nlast".as_bytes();
        for size in 1..text.len() {
            let mut buffer = LineBuffer::new(100);
            let mut lines: Vec<_> = text.chunks(size).flat_map(|chunk| buffer.push(chunk)).collect();
            lines.extend(buffer.finish());
            assert_eq!(lines, ["é one", "", "two", "last"], "chunks of {size}");
        }
    }

    #[test]
    fn an_endless_line_is_not_kept() {
        let mut buffer = LineBuffer::new(4);
        assert!(buffer.push(b"abc").is_empty());
        assert_eq!(buffer.push(b"de"), ["abcde"]);
        assert_eq!(buffer.finish(), None);
    }
}
