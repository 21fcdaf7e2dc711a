//! `memoize`: a call whose key is in the cache runs nothing, and one that succeeds is put there.

use tiphys_model::{Answer, CacheEntry, Memo, Path, Phase, Query, Stage};

use super::context::{Context, Step, refusal};
use super::parts::limits::Hold;
use super::{end, outputs, start};
use crate::{Error, names};

/// The longest key that a ConfigMap takes.
const MAX_KEY: usize = 253;

pub enum Recall {
    /// The node has its result.
    Hit,
    /// Its body must run.
    Miss,
}

/// Looks in the cache.
pub fn recall(cx: &mut Context, path: &Path) -> Step<Recall> {
    let program = cx.program.clone();
    let template = program.template_of(&cx.tree[path]);
    let Some(memoize) = &template.memoize else { return Ok(Recall::Miss) };
    let vars = cx.vars(path);
    let (cache, key) = (vars.render(&memoize.cache)?, vars.render(&memoize.key)?);
    // A node that was reopened goes on with its body. If its key has changed, the result is half
    // of one key's and half of the other's, so it is not saved.
    if cx.tree.children(path).next().is_some() {
        cx.tree
            .update_data(path, |data| data.memo.take_if(|memo| memo.key != key || memo.cache_name != cache));
        return Ok(Recall::Miss);
    }
    let max_age = vars.duration("memoize.maxAge", &memoize.max_age)?;
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    if key.is_empty() || key.len() > MAX_KEY || key.starts_with('-') || !key.bytes().all(is_allowed) {
        let key = &key[..key.floor_char_boundary(MAX_KEY)];
        let message =
            format!("invalid cache key: {key}: use up to {MAX_KEY} letters, digits and inner hyphens");
        return Err(Error::Invalid(message).into());
    }
    // As in Argo, so that calls which `parallelism` lines up find what those before them have saved.
    if cx.tree[path].attempt().is_some() {
        cx.wait_for_permit(path, Hold::Parallelism)?;
    }
    let entry = match cx.wait_for_answer(path, || Query::Recall { cache: cache.clone(), key: key.clone() })? {
        Answer::Recalled(entry) => entry,
        other => return Err(refusal(other).into()),
    };
    let entry = entry.filter(|entry| max_age.is_none_or(|age| cx.now <= entry.created_at + age));
    cx.tree.update_data(path, |data| data.memo = Some(Memo { hit: entry.is_some(), key, cache_name: cache }));
    let Some(entry) = entry else { return Ok(Recall::Miss) };
    cx.tree.update(path, |node| node.state = start::body_state(template));
    outputs::set(cx, path, entry.outputs)?;
    end::conclude(cx, path, Phase::Succeeded, String::new());
    Ok(Recall::Hit)
}

/// Saves the result before the node's locks are freed, so that their next holder finds it.
pub fn remember(cx: &mut Context, path: &Path) -> Step {
    let node = &cx.tree[path];
    let Memo { cache_name: cache, key, .. } = node.data.memo.clone().unwrap_or_default();
    let node_id = names::node_id(cx.program.name(), node);
    let entry = CacheEntry { node_id, outputs: node.data.outputs.clone(), created_at: cx.now };
    match cx.wait_for_answer(path, || Query::Remember { cache, key, entry })? {
        Answer::Remembered => {}
        // The work is done, so a cache that cannot take it does not undo it.
        other => cx.set_message(path, &format!("not memoized: {}", refusal(other))),
    }
    cx.release(path, Hold::Parallelism);
    cx.tree.update(path, |node| node.stage = Stage::Hooks);
    Ok(())
}
