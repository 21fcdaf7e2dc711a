use std::sync::Arc;

use serde_json::{Value, json};
use tiphys_cluster::{Access, Decision, Error, Kind, Objects, Paging, Preconditions, Selection, Watched};
use tiphys_loadtest::control_plane::{ADMIN, UNPRIVILEGED};

use crate::{next, setup};

fn workflow(name: &str, team: &str) -> Value {
    json!({"metadata": {"name": name, "labels": {"team": team}}, "spec": {"entrypoint": "main"}})
}

#[tokio::test]
async fn writes_honour_their_preconditions() {
    let Some((_, objects, ns)) = setup().await else { return };
    objects.dry_run(Kind::Workflow, &ns, &workflow("a", "x")).await.unwrap();
    let first = objects.create(Kind::Workflow, &ns, &workflow("a", "x")).await.unwrap();
    let suspend = |metadata: Value| json!({"metadata": metadata, "spec": {"suspend": true}});
    let guarded = suspend(json!({"resourceVersion": first["metadata"]["resourceVersion"]}));
    let second = objects.patch(Kind::Workflow, &ns, "a", &guarded).await.unwrap();
    assert_eq!(second["spec"], json!({"entrypoint": "main", "suspend": true}));

    for result in [
        objects.patch(Kind::Workflow, &ns, "a", &guarded).await.map(drop),
        objects.patch(Kind::Workflow, &ns, "a", &suspend(json!({"uid": "other"}))).await.map(drop),
        objects.replace(Kind::Workflow, &ns, &first).await.map(drop),
        objects.delete(Kind::Workflow, &ns, "a", &Preconditions::uid("other")).await,
    ] {
        assert!(matches!(result, Err(Error::Conflict(_))), "{result:?}");
    }
    let uid = Preconditions::uid(first["metadata"]["uid"].as_str().unwrap());
    objects.delete(Kind::Workflow, &ns, "a", &uid).await.unwrap();
    assert!(matches!(objects.get(Kind::Workflow, &ns, "a").await, Err(Error::NotFound(_))));
}

#[tokio::test]
async fn lists_select_and_page_and_watches_follow() {
    let Some((_, objects, ns)) = setup().await else { return };
    for (name, team) in [("a", "x"), ("b", "y"), ("c", "x")] {
        objects.create(Kind::Workflow, &ns, &workflow(name, team)).await.unwrap();
    }
    let selection =
        Selection { namespace: Some(ns.clone()), labels: "team in (x)".into(), ..Default::default() };
    let page =
        objects.list(Kind::Workflow, &selection, &Paging { limit: Some(1), after: None }).await.unwrap();
    let rest =
        objects.list(Kind::Workflow, &selection, &Paging { limit: None, after: page.next }).await.unwrap();
    assert_eq!([&page.items[0]["metadata"]["name"], &rest.items[0]["metadata"]["name"]], ["a", "c"]);
    assert_eq!(rest.next, None);

    let mut watch = objects.watch(Kind::Workflow, selection);
    while next(&mut watch).await != Watched::ListEnded {}
    objects.delete(Kind::Workflow, &ns, "c", &Preconditions::default()).await.unwrap();
    assert!(matches!(next(&mut watch).await, Watched::Left(left) if left["metadata"]["name"] == "c"));
}

#[tokio::test]
async fn a_page_of_large_objects_is_cut_to_its_bytes_and_a_watch_lists_them_all() {
    let Some((_, objects, ns)) = setup().await else { return };
    for index in 0..9 {
        let large =
            json!({"metadata": {"name": format!("large-{index}")}, "data": {"text": "x".repeat(1_000_000)}});
        objects.create(Kind::ConfigMap, &ns, &large).await.unwrap();
    }
    assert_eq!(objects.count(Kind::ConfigMap, Some(&ns)).await.unwrap().objects, Some(9));
    let selection = Selection { namespace: Some(ns), ..Default::default() };
    let page =
        objects.list(Kind::ConfigMap, &selection, &Paging { limit: Some(16), after: None }).await.unwrap();
    assert!((1..=4).contains(&page.items.len()) && page.next.is_some(), "{}", page.items.len());

    let (mut watch, mut seen) = (objects.watch(Kind::ConfigMap, selection), 0);
    assert_eq!(next(&mut watch).await, Watched::ListStarted);
    while next(&mut watch).await != Watched::ListEnded {
        seen += 1;
    }
    assert_eq!(seen, 9);
}

#[tokio::test]
async fn every_kind_is_served_where_we_look_for_it() {
    let Some((_, objects, _)) = setup().await else { return };
    for kind in Kind::ALL {
        let items = objects.list_all(kind, &Selection::default()).await.unwrap();
        assert!(items.iter().all(|item| item["kind"] == kind.as_str()), "{kind}");
    }
}

#[tokio::test]
async fn a_bad_token_differs_from_a_missing_right() {
    let Some((plane, objects, ns)) = setup().await else { return };
    let namespace = Some(ns.clone());
    let access = Access { verb: "create", kind: Kind::Workflow, subresource: None, namespace, name: None };
    let (admin, stranger) = (plane.token(ADMIN), plane.token(UNPRIVILEGED[3]));
    for token in [None, Some(""), Some("wrong"), Some("two\nlines")] {
        assert_eq!(objects.authorize(token, &access).await, Ok(Decision::Unauthenticated), "{token:?}");
        assert_eq!(objects.identify(token).await, Ok(None));
    }
    assert_eq!(objects.authorize(Some(&admin), &access).await, Ok(Decision::Allowed));
    assert!(matches!(objects.authorize(Some(&stranger), &access).await, Ok(Decision::Forbidden(_))));
    assert_eq!(objects.identify(Some(&stranger)).await.unwrap().unwrap().name, UNPRIVILEGED[3]);

    let as_stranger = Arc::new(objects).as_caller(&stranger).unwrap();
    let created = as_stranger.create(Kind::Workflow, &ns, &workflow("a", "x")).await;
    assert!(matches!(created, Err(Error::Rejected(_))), "{created:?}");
}
