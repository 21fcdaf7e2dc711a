//! What was last parsed from large texts, so that a loop whose items each pick from one list parses it once.
//!
//! It changes no result and no limit: the caller pays for a value whether or not it was kept.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tiphys_model::Text;

use super::Result;
use super::value::Value;

/// The functions that take a text apart. Each depends on its arguments alone.
const PARSERS: [&str; 9] =
    ["fromJSON", "fromJson", "mustFromJson", "split", "splitList", "splitAfter", "trim", "trimSuffix", "len"];

/// The latest entry is kept whatever its size.
const MAX_BYTES: usize = 64 << 20;
const MAX_ENTRIES: usize = 32;
/// How many calls of [`forget_unused`] an entry outlasts.
const MAX_AGE: u32 = 10;

struct Entry {
    /// By its address, since expr and sprig have functions of one name.
    function: usize,
    arguments: Vec<Value>,
    result: Value,
    age: u32,
}

/// The latest first.
static ENTRIES: Mutex<VecDeque<Entry>> = Mutex::new(VecDeque::new());

fn entries() -> MutexGuard<'static, VecDeque<Entry>> {
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn large(value: &Value) -> Option<&Arc<str>> {
    if let Value::Text(text) = value {
        Some(text).filter(|text| text.len() > Text::INLINE_BYTES)
    } else {
        None
    }
}

/// Comparing two large texts would cost what is to be saved.
fn is_same(a: &Value, b: &Value) -> bool {
    large(a).zip(large(b)).map_or_else(|| a.is_identical(b), |(a, b)| Arc::ptr_eq(a, b))
}

/// The result of `call`, which applies `function` to `arguments`.
pub(super) fn or_call(
    function: &super::function::Function,
    arguments: &[Value],
    call: impl FnOnce() -> Result<Value>,
) -> Result<Value> {
    if arguments.iter().all(|argument| large(argument).is_none()) || !PARSERS.contains(&function.name) {
        return call();
    }
    let function = std::ptr::from_ref(function).addr();
    let is_wanted = |entry: &Entry| {
        entry.function == function
            && entry.arguments.len() == arguments.len()
            && entry.arguments.iter().zip(arguments).all(|(a, b)| is_same(a, b))
    };
    let known = {
        let mut entries = entries();
        entries.iter().position(is_wanted).and_then(|index| entries.remove(index))
    };
    let result = known.map_or_else(call, |entry| Ok(entry.result))?;

    let mut entries = entries();
    entries.push_front(Entry { function, arguments: arguments.to_vec(), result: result.clone(), age: 0 });
    let mut bytes = 0;
    let fits = |entry: &&Entry| {
        bytes += entry.arguments.iter().chain([&entry.result]).map(Value::bytes).sum::<usize>();
        bytes <= MAX_BYTES
    };
    let kept = 1 + entries.iter().skip(1).take(MAX_ENTRIES).take_while(fits).count();
    entries.truncate(kept);
    Ok(result)
}

/// Call it about once a second.
pub fn forget_unused() {
    entries().retain_mut(|entry| {
        entry.age += 1;
        entry.age <= MAX_AGE
    });
}

#[cfg(test)]
mod tests {
    use super::super::builtins;
    use super::*;

    #[test]
    fn only_the_same_function_of_the_very_same_text_is_spared() {
        let text = || Value::from("x".repeat(Text::INLINE_BYTES + 1));
        let (first, mut calls) = (text(), 0);
        for (name, text, expected) in
            [("fromJSON", &first, 1), ("fromJSON", &first, 1), ("trim", &first, 2), ("fromJSON", &text(), 3)]
        {
            let call = || {
                calls += 1;
                Ok(Value::Int(calls))
            };
            let result = or_call(builtins::find(name).unwrap(), std::slice::from_ref(text), call);
            assert_eq!(result, Ok(Value::Int(expected)));
        }
    }
}
