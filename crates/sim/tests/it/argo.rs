//! P10: the cases of `tests/argo` give the values that Argo's controller gave. `loadtest compare --save`
//! wrote each `NAME.json`.

use std::path::Path;

use tiphys_loadtest::oracle::saved;

const SIMULATION: &str = env!("CARGO_BIN_EXE_tiphys-sim");

#[test]
fn each_saved_case_gives_argos_values_at_shard_size_1_and_500() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/argo");
    for shard_size in [1, 500] {
        let differences = saved::check(&folder, Path::new(SIMULATION), shard_size).unwrap();
        assert!(differences.is_empty(), "at shard size {shard_size}:\n{}", differences.join("\n"));
    }
}

#[test]
fn workflows_with_tags_in_every_field_give_the_same_values_whole_and_in_shards() {
    let differences = saved::check_shards(0..150, Path::new(SIMULATION)).unwrap();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
