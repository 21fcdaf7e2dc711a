//! What a watch yields.

use futures::stream::BoxStream;

/// Never ends: it waits out trouble and resumes by itself. Drop it to stop.
pub type Watch<T> = BoxStream<'static, Watched<T>>;

/// A watch opens with a list, and lists again whenever it cannot resume.
#[derive(Clone, Debug, PartialEq)]
pub enum Watched<T> {
    /// A `Seen` for every member follows, then `ListEnded`. A list that fails starts over with this.
    ListStarted,
    /// The latest state of a member, new or not.
    Seen(T),
    /// Whatever was not seen since the last `ListStarted` has left unnoticed.
    ListEnded,
    /// The last state of an object that was removed, or that no longer matches the selector. A pod
    /// that is released leaves this way, so only a `get` proves that something is gone.
    Left(T),
}

impl<T> Watched<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Watched<U> {
        match self {
            Self::ListStarted => Watched::ListStarted,
            Self::Seen(object) => Watched::Seen(convert(object)),
            Self::ListEnded => Watched::ListEnded,
            Self::Left(object) => Watched::Left(convert(object)),
        }
    }
}
