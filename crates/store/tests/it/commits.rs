//! What a worker writes and reads.

use std::sync::Arc;
use std::time::Duration;

use tiphys_loadtest::postgres::Postgres;
use tiphys_model::exec::Direction;
use tiphys_model::mail::{ToCoordinator, ToShard};
use tiphys_model::pod::Attempt;
use tiphys_model::{
    Commit, Discard, Due, Epoch, Head, Node, NodeData, NodeWrite, Path, Phase, RunId, ShardId, SiteId, Slot,
    Summary, Tally,
};
use tiphys_store::sql::sql;
use tiphys_store::{Error, Loaded, SlotLease, Store};

on_both!(
    a_load_gives_back_what_was_committed,
    a_commit_names_only_the_late_steps_that_have_changed,
    a_stale_epoch_or_version_is_refused_and_the_rest_lands,
    a_commit_that_cannot_be_stored_poisons_no_other,
    letters_keep_their_order_and_go_with_the_commit_that_consumes_them,
    children_come_in_order_across_shards_and_pages,
    a_retry_removes_rows_and_the_shards_under_them,
    discards_wait_for_their_moment,
    parcels_are_kept_by_attempt_and_direction,
);

struct Fixture {
    store: Store,
    run: RunId,
}

fn lease(slot: u16) -> SlotLease {
    SlotLease { slot: Slot(slot), epoch: Epoch(0) }
}

fn path(text: &str) -> Path {
    text.parse().unwrap()
}

fn data(text: &str) -> Arc<NodeData> {
    Arc::new(NodeData { display_name: Some(text.into()), ..NodeData::default() })
}

fn write(at: &str, phase: Phase) -> NodeWrite {
    let node = Node { path: path(at), name: format!("a\0{at}"), phase, data: data("b\0"), ..Node::default() };
    NodeWrite { node, live: !phase.is_terminal(), data_changed: true }
}

fn paths(nodes: &[Node]) -> Vec<String> {
    nodes.iter().map(|node| node.path.to_string()).collect()
}

impl Fixture {
    async fn new(url: &str) -> Self {
        let store = Store::connect(url).await.unwrap();
        let run = sql("INSERT INTO runs (spec) VALUES ($1) RETURNING id").bind(b"{}".as_slice());
        Self { run: run.one(&store).await.unwrap().get(0).unwrap(), store }
    }

    /// A new shard's first commit, as yet empty.
    async fn shard(&self, slot: u16, top: &str) -> Commit {
        let head =
            Head { top: Node { path: path(top), data: data("top"), ..Node::default() }, ..Head::default() };
        let mut tx = self.store.begin().await.unwrap();
        let shard = tx.insert_shard(self.run, None, Slot(slot), &head).await.unwrap();
        tx.commit().await.unwrap();
        Commit { run: self.run, shard, head, ..Commit::default() }
    }

    async fn land(&self, slot: u16, commit: Commit) {
        assert_eq!(self.store.commit(&[(lease(slot), commit)]).await.results, [Ok(())]);
    }

    async fn load(&self, slot: u16, shard: ShardId) -> Loaded {
        self.store.load_shard(lease(slot), shard).await.unwrap().unwrap()
    }

    async fn written(&self) -> Vec<String> {
        paths(&self.store.items(self.run, &Path::root(), 0, usize::MAX).await.unwrap())
    }
}

async fn a_load_gives_back_what_was_committed(url: &str) {
    let fixture = Fixture::new(url).await;
    let empty = fixture.shard(3, "").await;
    let nodes = vec![write("0.1", Phase::Failed), write("0.0", Phase::Pending), write("0", Phase::Running)];
    fixture.land(3, Commit { nodes, ..empty.clone() }).await;

    let running = write("0.0", Phase::Running);
    let bare = NodeWrite {
        node: Node { data: Arc::default(), ..running.node.clone() },
        live: true,
        data_changed: false,
    };
    fixture.land(3, Commit { version: 1, busy: true, nodes: vec![bare], ..empty.clone() }).await;
    let loaded = fixture.load(3, empty.shard).await;
    assert_eq!((loaded.row.version, &loaded.row.head), (2, &empty.head));
    assert_eq!(loaded.live, [write("0", Phase::Running).node, running.node]);
    assert_eq!(paths(&fixture.store.shard_nodes(empty.shard).await.unwrap()), ["0", "0.0", "0.1"]);
    assert_eq!(paths(&fixture.store.all_failures(fixture.run).await.unwrap()), ["0.1"]);
    assert_eq!(fixture.store.shards_to_wake(&[], &[Slot(3)]).await.unwrap(), [(empty.shard, Slot(3))]);
    assert_eq!(fixture.store.shards_to_wake(&[Slot(3)], &[Slot(4)]).await.unwrap(), []);

    let asked = [path("0.1"), path("0.2")].into();
    let (_, found) = fixture.store.nodes_under_lease(lease(3), empty.shard, &asked).await.unwrap().unwrap();
    assert_eq!(paths(&found), ["0.1"]);

    let mut last = Commit { version: 2, top_data_changed: true, sealed: true, ..empty };
    last.head.top.data = data("new");
    fixture.land(3, last.clone()).await;
    let row = fixture.load(3, last.shard).await.row;
    assert_eq!((row.sealed, row.head), (true, last.head));
}

async fn a_commit_names_only_the_late_steps_that_have_changed(url: &str) {
    let fixture = Fixture::new(url).await;
    let empty = fixture.shard(0, "").await;
    let step = |site, unstarted| {
        let mut tally = Tally::default();
        tally.unstarted = unstarted;
        (SiteId(site), tally)
    };
    let late = Summary::FIRST_STEP_APART.0;
    for (version, steps) in [(0, [step(late, 1), step(late + 1, 2)]), (1, [step(0, 3), step(late + 1, 4)])] {
        let mut commit = Commit { version, ..empty.clone() };
        commit.head.summary.steps = steps.into();
        fixture.land(0, commit).await;
    }
    let expected = [step(0, 3), step(late, 1), step(late + 1, 4)].into();
    assert_eq!(fixture.load(0, empty.shard).await.row.head.summary.steps, expected);
    assert_eq!(fixture.store.heads(&[empty.shard]).await.unwrap()[0].2.summary.steps, expected);
}

async fn a_stale_epoch_or_version_is_refused_and_the_rest_lands(url: &str) {
    let fixture = Fixture::new(url).await;
    let mut commits = Vec::new();
    for slot in 0..3 {
        let (nodes, to_coordinator) =
            (vec![write(&slot.to_string(), Phase::Running)], vec![ToCoordinator::Sealed]);
        commits.push((lease(slot), Commit { nodes, to_coordinator, ..fixture.shard(slot, "").await }));
    }
    sql("UPDATE slots SET epoch = 1 WHERE slot = 0").run(&fixture.store).await.unwrap();
    fixture.land(1, Commit { run: fixture.run, shard: commits[1].1.shard, ..Commit::default() }).await;

    assert_eq!(
        fixture.store.commit(&commits).await.results,
        [Err(Error::Fenced), Err(Error::Conflict), Ok(())]
    );
    assert_eq!(fixture.written().await, ["2"]);
    assert_eq!(sql("SELECT id FROM coordinator_mail").all(&fixture.store).await.unwrap().len(), 1);
    let fenced = commits[0].1.shard;
    assert_eq!(fixture.store.shard(fenced).await.unwrap().unwrap().version, 0);
    assert_eq!(fixture.store.load_shard(lease(0), fenced).await.unwrap_err(), Error::Fenced);
    assert_eq!(fixture.store.nodes_under_lease(lease(0), fenced, &[].into()).await, Err(Error::Fenced));
}

#[tokio::test]
async fn a_commit_waits_for_a_move_that_is_under_way_and_is_then_fenced() {
    let Some(postgres) = Postgres::shared() else { return };
    let fixture = Fixture::new(&postgres.create_database().unwrap()).await;
    let commits = [(lease(0), fixture.shard(0, "").await)];
    let mut moving = fixture.store.begin().await.unwrap();
    sql("UPDATE slots SET epoch = 1 WHERE slot = 0").run(&mut moving).await.unwrap();
    let blocked =
        "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    let finish_move = async {
        while sql(blocked).optional(&fixture.store).await.unwrap().is_none() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        moving.commit().await.unwrap();
        std::future::pending().await
    };
    tokio::select! {
        landed = fixture.store.commit(&commits) => assert_eq!(landed.results, [Err(Error::Fenced)]),
        () = finish_move => {}
    }
}

async fn a_commit_that_cannot_be_stored_poisons_no_other(url: &str) {
    let fixture = Fixture::new(url).await;
    sql("CREATE UNIQUE INDEX refuses ON nodes (shard)").run(&fixture.store).await.unwrap();
    let mut commits = Vec::new();
    for nodes in [&["0"][..], &["1", "2"], &["3"]] {
        let nodes = nodes.iter().map(|at| write(at, Phase::Running)).collect();
        commits.push((lease(0), Commit { nodes, ..fixture.shard(0, "").await }));
    }
    assert_eq!(fixture.store.commit(&commits).await.results, [Ok(()), Err(Error::Conflict), Ok(())]);
    assert_eq!(fixture.written().await, ["0", "3"]);
}

#[tokio::test]
async fn a_key_that_is_too_long_for_postgres_is_bad_data_and_no_outage() {
    let Some(postgres) = Postgres::shared() else { return };
    let fixture = Fixture::new(&postgres.create_database().unwrap()).await;
    let deep: Vec<_> = (0..2000_u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 1).to_string()).collect();
    let commit = Commit { nodes: vec![write(&deep.join("."), Phase::Running)], ..fixture.shard(0, "").await };
    let results = fixture.store.commit(&[(lease(0), commit)]).await.results;
    assert!(matches!(results[..], [Err(Error::Data(_))]), "{results:?}");
}

async fn letters_keep_their_order_and_go_with_the_commit_that_consumes_them(url: &str) {
    let fixture = Fixture::new(url).await;
    let (parent, child) = (fixture.shard(5, "").await, fixture.shard(0, "0").await);
    let letters: Vec<_> =
        (0..100).map(|count| ToShard::Grant { key: tiphys_model::Key::Parallelism, count }).collect();
    let mut to_shards: Vec<_> = letters.iter().map(|letter| (parent.shard, letter.clone())).collect();
    to_shards.push((ShardId(999), ToShard::Start));
    let landed = fixture.store.commit(&[(lease(0), Commit { to_shards, ..child })]).await;
    assert_eq!(landed.addressees, [(parent.shard, Slot(5))].into());
    assert_eq!(fixture.store.shards_to_wake(&[Slot(5)], &[]).await.unwrap(), [(parent.shard, Slot(5))]);

    let mut mail = fixture.load(5, parent.shard).await.mail;
    assert!(mail.iter().map(|(_, letter)| letter).eq(&letters));
    let unread = mail.remove(40);
    fixture.land(5, Commit { consumed: mail.iter().map(|(id, _)| *id).collect(), ..parent.clone() }).await;
    let left = fixture.store.mailboxes(&[parent.shard, ShardId(999)]).await.unwrap();
    assert_eq!(left, [(parent.shard, Ok(vec![unread]))].into());
}

async fn children_come_in_order_across_shards_and_pages(url: &str) {
    let fixture = Fixture::new(url).await;
    let item = |index: u32| format!("1.{index}");
    for odd in [1, 0] {
        let mut nodes: Vec<_> =
            (0..2501).map(|half| write(&item(half * 2 + odd), Phase::Succeeded)).collect();
        nodes.extend(["0.0", "2.0", "1", "1.0.0", "1.h0", "1.x"].map(|other| write(other, Phase::Succeeded)));
        fixture.land(0, Commit { nodes, ..fixture.shard(0, "1").await }).await;
    }
    let page = async |first, bytes| fixture.store.items(fixture.run, &path("1"), first, bytes).await.unwrap();
    assert_eq!(paths(&page(7, 1).await), [item(7)], "a page ends once it has its bytes");
    let children = [page(0, usize::MAX).await, page(5000, usize::MAX).await].concat();
    assert_eq!(paths(&children), (0..5002).map(item).collect::<Vec<_>>());
    assert_eq!(children[5001].data, data("b\0"));
}

async fn a_retry_removes_rows_and_the_shards_under_them(url: &str) {
    let fixture = Fixture::new(url).await;
    let (root, kept, doomed) =
        (fixture.shard(0, "").await, fixture.shard(0, "1").await, fixture.shard(0, "2.4").await);
    let nodes = ["1", "2", "3"].map(|at| write(at, Phase::Failed)).into();
    fixture.land(0, Commit { nodes, to_shards: vec![(doomed.shard, ToShard::Start)], ..root.clone() }).await;
    fixture.land(0, Commit { nodes: vec![write("2.4.0", Phase::Failed)], ..doomed.clone() }).await;

    let (removed, abandoned) = (vec![path("2"), path("3")], vec![path("2")]);
    fixture
        .land(0, Commit { version: 1, removed, abandoned, nodes: vec![write("3", Phase::Pending)], ..root })
        .await;
    assert_eq!(fixture.written().await, ["1", "3"]);
    assert!(fixture.store.shard(kept.shard).await.unwrap().is_some());
    assert!(fixture.store.load_shard(lease(0), doomed.shard).await.unwrap().is_none());
    assert_eq!(fixture.store.shard_nodes(doomed.shard).await.unwrap(), []);
    assert_eq!(fixture.store.mailboxes(&[doomed.shard]).await.unwrap(), [].into());
    assert!(fixture.shard(0, "2.4").await.shard > doomed.shard, "an id is never used again");
}

async fn discards_wait_for_their_moment(url: &str) {
    let fixture = Fixture::new(url).await;
    let discard = |uid: &str, due, delay| Discard {
        namespace: "ns".into(),
        name: "p".into(),
        uid: uid.into(),
        due,
        delay,
    };
    let discards = vec![
        discard("a", Due::Now, Duration::ZERO),
        discard("b", Due::OnCompletion, Duration::ZERO),
        discard("c", Due::OnSuccess, Duration::ZERO),
        discard("never", Due::OnCompletion, Duration::MAX),
    ];
    fixture.land(2, Commit { discards, ..fixture.shard(2, "").await }).await;
    let due = async |slot| {
        let due = fixture.store.due_discards(&[Slot(slot)], 10).await.unwrap();
        due.into_iter().map(|discard| discard.pod.uid).collect::<Vec<_>>()
    };
    let end = async |succeeded| {
        let mut tx = fixture.store.begin().await.unwrap();
        tx.arm_discards(fixture.run, succeeded).await.unwrap();
        tx.commit().await.unwrap();
    };
    assert_eq!((due(2).await, due(1).await), (vec!["a".to_owned()], vec![]));
    fixture.store.forget_discards(&["a".into()]).await.unwrap();
    end(false).await;
    assert_eq!(due(2).await, ["b"]);
    fixture.store.postpone_discards(&["b".into()], Duration::from_secs(3600)).await.unwrap();
    end(true).await;
    assert_eq!(due(2).await, ["c"]);
}

async fn parcels_are_kept_by_attempt_and_direction(url: &str) {
    let Fixture { store, run } = Fixture::new(url).await;
    let attempt = Attempt { run, ..Attempt::default() };
    for body in [b"\0a", b"\0b"] {
        store.put_parcel(&attempt, Direction::Upload, body).await.unwrap();
    }
    assert_eq!(store.parcel(&attempt, Direction::Upload).await, Ok(Some(b"\0b".into())));
    assert_eq!(store.parcel(&attempt, Direction::Download).await, Ok(None));
    assert_eq!(store.parcel(&Attempt { incarnation: 1, ..attempt }, Direction::Upload).await, Ok(None));
}
