use tiphys_lang::merge::strategic;

use crate::value;

/// A pod's spec, a patch, and what `kubectl patch --local` makes of them.
const CASES: &[[&str; 3]] = &[
    ["{nodeSelector: {a: p, b: q}}", "{nodeSelector: {a: null, c: r}}", "{nodeSelector: {b: q, c: r}}"],
    [
        "{containers: [{name: m, image: i, args: [a], env: [{name: A}, {name: B}]}]}",
        "{containers: [{name: m, args: [b], env: [{name: C}]}]}",
        "{containers: [{name: m, image: i, args: [b], env: [{name: C}, {name: A}, {name: B}]}]}",
    ],
    [
        "{volumes: [{name: a}, {name: b}, {name: c}]}",
        "{volumes: [{name: b, emptyDir: {}}, {name: d}]}",
        "{volumes: [{name: a}, {name: b, emptyDir: {}}, {name: d}, {name: c}]}",
    ],
    ["{volumes: [{name: a}, {name: b}]}", "{volumes: [{name: a, $patch: delete}]}", "{volumes: [{name: b}]}"],
    ["{volumes: [{name: a}]}", "{volumes: [{name: b}, {$patch: replace}]}", "{volumes: [{name: b}]}"],
    ["{nodeSelector: {a: p}}", "{nodeSelector: {$patch: replace, b: q}}", "{nodeSelector: {b: q}}"],
    ["{tolerations: [{key: a}]}", "{tolerations: [{key: b}]}", "{tolerations: [{key: b}]}"],
    [
        "{volumes: [{name: a, emptyDir: {}}]}",
        "{volumes: [{name: a, $retainKeys: [name, secret], secret: {secretName: s}}]}",
        "{volumes: [{name: a, secret: {secretName: s}}]}",
    ],
    [
        "{volumes: [{name: a}, {name: b}]}",
        "{$setElementOrder/volumes: [{name: b}, {name: a}]}",
        "{volumes: [{name: b}, {name: a}]}",
    ],
];

#[test]
fn patches_give_what_kubernetes_gives() {
    for [base, patch, expected] in CASES {
        let mut merged = value(base);
        strategic(&mut merged, &value(patch)).unwrap();
        assert_eq!(merged, value(expected), "{patch}");
    }
}

#[test]
fn a_bad_patch_is_explained_and_changes_nothing() {
    let base = value("{containers: [{name: main}]}");
    for (patch, expected) in [
        (
            "{a: 1, containers: [{image: i}]}",
            "containers: an item has no \"name\", which says what it patches",
        ),
        ("{containers: [main]}", "containers: each item must be a map"),
        ("{$patch: drop}", "$patch must be merge, replace or delete"),
        ("[]", "a patch must be a map of fields"),
    ] {
        let mut merged = base.clone();
        assert_eq!(strategic(&mut merged, &value(patch)).unwrap_err(), expected);
        assert_eq!(merged, base);
    }
}
