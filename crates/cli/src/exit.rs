//! How a command ends.

use std::io::Write;
use std::process::ExitCode;

use crate::client::text;

pub type CommandResult<T = ()> = Result<T, Failure>;

pub enum Failure {
    /// Bad usage or an invalid manifest.
    Usage(anyhow::Error),
    Trouble(anyhow::Error),
    /// The output has said why.
    Told(ExitCode),
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Trouble(error.into())
    }
}

pub fn usage(error: impl Into<anyhow::Error>) -> Failure {
    Failure::Usage(error.into())
}

pub fn report(result: CommandResult) -> ExitCode {
    let (code, error) = match result {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Told(code)) => return code,
        Err(Failure::Trouble(error)) => (1, error),
        Err(Failure::Usage(error)) => (2, error),
    };
    remark(&format!("error: {error:#}"));
    ExitCode::from(code)
}

/// A line on standard error. Unlike `eprintln!`, it survives a terminal that has been closed.
pub fn remark(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", text::verbatim(line));
}
