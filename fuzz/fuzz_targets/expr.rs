#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(expr) = tiphys_lang::expr::Expr::parse(text) {
        _ = (expr.variables(), expr.eval(&tiphys_fuzz::scope()));
    }
});
