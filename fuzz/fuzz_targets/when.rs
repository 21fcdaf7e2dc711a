#![no_main]

use tiphys_lang::when;

libfuzzer_sys::fuzz_target!(|text: &str| {
    _ = (when::evaluate(text), when::evaluate_strict(text));
});
