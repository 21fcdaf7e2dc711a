#![no_main]

use tiphys_lang::tags::{self, Unresolved};

libfuzzer_sys::fuzz_target!(|text: &str| {
    _ = (tags::references(text), tags::sole_tag(text));
    let scope = tiphys_fuzz::scope();
    for mode in [Unresolved::Defer, Unresolved::Keep, Unresolved::Fail, Unresolved::Strict] {
        let rendered = tags::render(text, &scope, mode);
        if !text.contains("{{") {
            assert_eq!(rendered.ok().as_deref(), Some(text), "text without a tag stays as it is");
        }
    }
});
