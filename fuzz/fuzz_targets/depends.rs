#![no_main]

libfuzzer_sys::fuzz_target!(|depends: &str| {
    let tasks = serde_json::json!([
        {"name": "a", "template": "work"},
        {"name": "b", "template": "work", "withItems": [1, 2]},
        {"name": "c", "template": "work", "depends": depends},
    ]);
    tiphys_fuzz::compile(serde_json::json!({
        "metadata": {"name": "wf"},
        "spec": {"entrypoint": "main", "templates": [
            {"name": "main", "dag": {"tasks": tasks}},
            {"name": "work", "container": {"image": "busybox"}},
        ]},
    }));
});
