//! The queries that nodes have asked since the load. A node has one at a time.

use std::collections::HashMap;

use tiphys_model::{Answer, Path};

#[derive(Debug, Default)]
pub struct Reads {
    /// With its answer, from when that comes until the node takes it.
    open: HashMap<Path, Option<Answer>>,
}

impl Reads {
    pub fn is_open(&self, path: &Path) -> bool {
        self.open.contains_key(path)
    }

    pub fn open(&mut self, path: &Path) {
        self.open.insert(path.clone(), None);
    }

    /// An answer that nobody waits for is dropped.
    pub fn answer(&mut self, path: &Path, answer: Answer) {
        if let Some(open) = self.open.get_mut(path) {
            *open = Some(answer);
        }
    }

    pub fn take_answer(&mut self, path: &Path) -> Option<Answer> {
        let answer = self.open.get_mut(path)?.take()?;
        self.close(path);
        Some(answer)
    }

    pub fn close(&mut self, path: &Path) {
        self.open.remove(path);
    }
}
