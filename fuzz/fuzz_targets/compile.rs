#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for document in tiphys_lang::yaml::parse("fuzz.yaml", bytes).unwrap_or_default() {
        tiphys_lang::lint(&document.value, &[]);
        tiphys_fuzz::compile(document.value);
    }
});
