//! `memoize`: a call whose key is in the cache runs nothing, and one that succeeds is put there.

use tiphys_model::{Answer, CacheEntry, Memo, Path, Phase, Query, Stage};

use super::call::body_state;
use super::limits::Hold;
use super::{Flow, Shard, Step, refusal};
use crate::names;

/// The longest key that a ConfigMap takes.
const MAX_KEY: usize = 253;

impl Shard {
    /// Looks in the cache. `None` means that the body must run.
    pub(super) fn recall(&mut self, path: &Path) -> Result<Option<Flow>, String> {
        let program = self.program.clone();
        let template = program.template_of(&self.tree[path]);
        let Some(memoize) = &template.memoize else { return Ok(None) };
        let vars = self.vars(path);
        let (cache, key) = (vars.render(&memoize.cache)?, vars.render(&memoize.key)?);
        // A node that was reopened goes on with its body. If its key has changed, the result is half
        // of one key's and half of the other's, so it is not saved.
        if self.tree.children(path).next().is_some() {
            self.tree.update_data(path, |data| {
                data.memo.take_if(|memo| memo.key != key || memo.cache_name != cache)
            });
            return Ok(None);
        }
        let max_age = vars.duration("memoize.maxAge", &memoize.max_age)?;
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
        if key.is_empty() || key.len() > MAX_KEY || key.starts_with('-') || !key.bytes().all(is_allowed) {
            let key = &key[..key.floor_char_boundary(MAX_KEY)];
            return Err(format!(
                "invalid cache key: {key}: use up to {MAX_KEY} letters, digits and inner hyphens"
            ));
        }
        // As in Argo, so that calls which `parallelism` lines up find what those before them have saved.
        if self.tree[path].pod().is_some() && !self.acquire(path, Hold::Parallelism) {
            return Ok(Some(Flow::Blocked));
        }
        let entry = match self.ask(path, || Query::Recall { cache: cache.clone(), key: key.clone() }) {
            None => return Ok(Some(Flow::Blocked)),
            Some(Answer::Recalled(entry)) => entry,
            Some(other) => return Err(refusal(other)),
        };
        let entry = entry.filter(|entry| max_age.is_none_or(|age| self.now <= entry.created_at + age));
        self.tree.update_data(path, |data| {
            data.memo = Some(Memo { hit: entry.is_some(), key, cache_name: cache })
        });
        let Some(entry) = entry else { return Ok(None) };
        self.tree.update(path, |node| node.state = body_state(template));
        self.set_outputs(path, entry.outputs)?;
        self.conclude(path, Phase::Succeeded, String::new());
        Ok(Some(Flow::Moved))
    }

    /// Saves the result before the node's locks are freed, so that their next holder finds it.
    pub(super) fn step_remember(&mut self, path: &Path) -> Step {
        let node = &self.tree[path];
        let Memo { cache_name: cache, key, .. } = node.data.memo.clone().unwrap_or_default();
        let node_id = names::node_id(self.program.name(), node);
        let entry = CacheEntry { node_id, outputs: node.data.outputs.clone(), created_at: self.now };
        match self.ask(path, || Query::Remember { cache, key, entry }) {
            None => return Ok(Flow::Blocked),
            Some(Answer::Remembered) => {}
            // The work is done, so a cache that cannot take it does not undo it.
            Some(other) => self.set_message(path, &format!("not memoized: {}", refusal(other))),
        }
        self.release(path, Hold::Parallelism);
        self.tree.update(path, |node| node.stage = Stage::Hooks);
        Ok(Flow::Moved)
    }
}
