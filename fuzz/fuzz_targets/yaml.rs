#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(fault) = tiphys_lang::yaml::parse("fuzz.yaml", bytes) {
        assert!(!fault.to_string().is_empty());
    }
});
