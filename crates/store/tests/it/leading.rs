//! What the leading coordinator writes and reads.

use std::collections::BTreeSet;
use std::time::Duration;

use tiphys_loadtest::postgres::Postgres;
use tiphys_model::control::{Batch, OpenShard, Standing};
use tiphys_model::mail::{Reopen, ToCoordinator, ToShard};
use tiphys_model::{
    Account, Command, Commit, Epoch, Halt, Head, Key, Lock, LockUse, Node, NodeWrite, Outcome, Path, Phase,
    Run, RunId, RunSpec, ShardId, Slot, State, Time, Wait,
};
use tiphys_store::sql::sql;
use tiphys_store::{Error, Leader, Retried, SlotLease, SlotOwner, Store};

on_both!(
    a_successor_fences_the_leader_before_it,
    a_load_gives_back_what_the_batches_left,
    the_barrier_refuses_a_run_with_an_unsealed_shard,
    a_retry_answers_its_command_and_voids_old_mail,
    a_large_runs_picture_is_small_and_closed,
    a_picture_names_who_holds_the_lock_that_it_waits_for,
);

const LEASE: Duration = Duration::from_secs(600);

struct Fixture {
    store: Store,
    leader: Leader,
}

fn shard(id: i64, run: RunId, parent: Option<ShardId>) -> OpenShard {
    OpenShard { id: ShardId(id), run, parent, start: 4, items: 5, load: 6, ..OpenShard::default() }
}

fn mutex() -> Lock {
    Lock::Mutex { namespace: "n".into(), name: "m\0".into() }
}

fn holding(run: RunId, shard: ShardId) -> (RunId, ShardId, Vec<Standing>) {
    let account = Account { wanted: 0, held: 1 };
    (run, shard, vec![Standing { key: Key::Locks(vec![mutex()]), limit: None, account }])
}

impl Fixture {
    async fn new(url: &str) -> Self {
        let store = Store::connect(url).await.unwrap();
        Self { leader: store.leases().try_lead("first", "url", LEASE).await.unwrap().unwrap(), store }
    }

    /// A run under way, whose root shard has this id.
    async fn start(&self, name: &str, root: i64) -> RunId {
        let run = Run {
            uid: name.into(),
            namespace: "n".into(),
            name: name.into(),
            object_exists: true,
            ..Run::default()
        };
        let id = self.leader.runs().admit(&run, &RunSpec::default()).await.unwrap();
        let created = vec![(shard(root, id, None), Head::default())];
        let batch = Batch { created, started: vec![(id, ShardId(root), Time(5))], ..Batch::default() };
        self.leader.control().land(&batch).await.unwrap();
        id
    }

    async fn commit(&self, commit: Commit) {
        let lease = SlotLease { slot: Slot(0), epoch: Epoch(0) };
        assert!(self.store.commits().write(&[(lease, commit)]).await.results.iter().all(Result::is_ok));
    }

    async fn seal(&self, run: RunId, shard: i64, phase: Phase) {
        let head =
            Head { top: Node { phase, message: "why\0".into(), ..Node::default() }, ..Head::default() };
        let to_coordinator = vec![ToCoordinator::Sealed];
        self.commit(Commit {
            run,
            shard: ShardId(shard),
            head,
            sealed: true,
            to_coordinator,
            ..Commit::default()
        })
        .await;
    }

    async fn run(&self, id: RunId) -> Run {
        self.store.runs().get(id).await.unwrap().unwrap()
    }
}

async fn a_successor_fences_the_leader_before_it(url: &str) {
    let Fixture { store, leader } = Fixture::new(url).await;
    assert!(store.leases().try_lead("second", "url", LEASE).await.unwrap().is_none());
    leader.renew(Duration::ZERO).await.unwrap();
    let successor = store.leases().try_lead("second", "url", LEASE).await.unwrap().unwrap();

    let moves = [SlotOwner { slot: Slot(1), owner: Some("w".into()), epoch: Epoch(1) }];
    assert_eq!(leader.renew(LEASE).await, Err(Error::Fenced));
    assert_eq!(leader.move_slots(&moves).await, Err(Error::Fenced));
    assert_eq!(leader.control().land(&Batch::default()).await, Err(Error::Fenced));
    assert_eq!(leader.runs().admit(&Run::default(), &RunSpec::default()).await, Err(Error::Fenced));
    leader.resign().await.unwrap();
    assert!(store.leases().try_lead("third", "url", LEASE).await.unwrap().is_none());

    assert_eq!(successor.move_slots(&moves).await, Ok(()));
    assert_eq!(successor.move_slots(&moves).await, Err(Error::Conflict));
    successor.resign().await.unwrap();
    assert!(store.leases().try_lead("third", "url", LEASE).await.unwrap().is_some());
}

#[tokio::test]
async fn a_paused_transaction_holds_up_neither_a_takeover_nor_a_move() {
    let Some(postgres) = Postgres::shared() else { return };
    let url = postgres.create_database().unwrap();
    let Fixture { store, leader } = Fixture::new(&url).await;
    let paused_leader = leader.begin().await.unwrap();
    let mut paused_worker = store.begin().await.unwrap();
    sql("SELECT 1 FROM slots WHERE slot = 1 {for share}").run(&mut paused_worker).await.unwrap();
    leader.renew(Duration::ZERO).await.unwrap();

    let standby = Store::connect(&url).await.unwrap();
    let successor = standby.leases().try_lead("second", "url", LEASE).await.unwrap().unwrap();
    successor.move_slots(&[SlotOwner { slot: Slot(1), owner: None, epoch: Epoch(1) }]).await.unwrap();
    assert!(paused_leader.commit().await.is_err());
    assert!(paused_worker.commit().await.is_err());
}

async fn a_load_gives_back_what_the_batches_left(url: &str) {
    let fixture = Fixture::new(url).await;
    let run = fixture.start("a", 1).await;
    let children = [2, 3].map(|id| shard(id, run, Some(ShardId(1))));
    let batch = Batch {
        created: children.iter().map(|child| (child.clone(), Head::default())).collect(),
        steered: vec![(run, Some(Halt::Stop), true)],
        accounts: vec![holding(run, ShardId(2))],
        closed: vec![(run, Key::Template(Path::root()))],
        ..Batch::default()
    };
    fixture.leader.control().land(&batch).await.unwrap();
    fixture.seal(run, 3, Phase::Succeeded).await;

    let loaded = fixture.leader.control().load().await.unwrap();
    assert_eq!((loaded.runs[0].halt, loaded.runs[0].paused), (Some(Halt::Stop), true));
    assert_eq!(
        (loaded.accounts, loaded.closed, loaded.last_shard),
        (batch.accounts, batch.closed, ShardId(3))
    );
    assert!(children.iter().all(|child| loaded.shards.contains(child)), "its Sealed letter is unread");

    let consumed = fixture
        .store
        .inbox()
        .read(10, std::iter::empty())
        .await
        .unwrap()
        .letters
        .iter()
        .map(|letter| letter.id)
        .collect();
    let batch = Batch { consumed, accounts: vec![(run, ShardId(2), Vec::new())], ..Batch::default() };
    fixture.leader.control().land(&batch).await.unwrap();
    assert_eq!(
        fixture.leader.control().land(&batch).await,
        Err(Error::Conflict),
        "a letter takes effect once"
    );
    let loaded = fixture.leader.control().load().await.unwrap();
    assert_eq!((loaded.shards.len(), loaded.accounts.len()), (2, 0));
}

async fn the_barrier_refuses_a_run_with_an_unsealed_shard(url: &str) {
    let fixture = Fixture::new(url).await;
    let run = fixture.start("a", 1).await;
    let created = vec![(shard(2, run, Some(ShardId(1))), Head::default())];
    let accounts = vec![holding(run, ShardId(1))];
    fixture.leader.control().land(&Batch { created, accounts, ..Batch::default() }).await.unwrap();
    fixture.seal(run, 1, Phase::Failed).await;

    let accounts = vec![(run, ShardId(1), Vec::new())];
    let barrier = Batch { accounts, finished: vec![(run, Time(9))], ..Batch::default() };
    assert_eq!(fixture.leader.control().land(&barrier).await, Err(Error::Conflict));
    assert_eq!(fixture.run(run).await.phase, Phase::Running);
    assert_eq!(fixture.leader.control().load().await.unwrap().accounts.len(), 1, "it keeps its lock");

    fixture.seal(run, 2, Phase::Succeeded).await;
    assert_eq!(fixture.leader.control().land(&barrier).await, Ok(vec![(run, Phase::Failed)]));
    let finished = fixture.run(run).await;
    assert_eq!((finished.message.as_str(), finished.finished_at), ("why\0", Some(Time(9))));
    assert_eq!(
        fixture.store.runs().unsettled().await.unwrap(),
        [finished],
        "its object is still owed a write"
    );
}

async fn a_retry_answers_its_command_and_voids_old_mail(url: &str) {
    let fixture = Fixture::new(url).await;
    let Fixture { store, leader } = &fixture;
    let id = fixture.start("a", 1).await;
    fixture.seal(id, 1, Phase::Failed).await;
    let letters = vec![(ShardId(1), ToShard::Grant { key: Key::Parallelism, count: 1 })];
    leader
        .control()
        .land(&Batch { letters, finished: vec![(id, Time(9))], ..Batch::default() })
        .await
        .unwrap();
    let run = fixture.run(id).await;
    leader.runs().archive(&run).await.unwrap();

    let reopen = Reopen { generation: 1, failed: true, ..Reopen::default() };
    let retry = Command::Retry {
        reopen: reopen.clone(),
        parameters: [("p".into(), "\0".into())].into(),
        refresh_templates: true,
    };
    let command = store.commands().submit(&run, &retry).await.unwrap();
    assert_eq!(store.commands().pending("n", "a").await.unwrap()[0].command, Some(retry));
    assert_eq!(store.commands().outcome(command).await, Ok(None));

    let spec = RunSpec { generation: 1, ..RunSpec::default() };
    let retried = || Retried {
        run: &run,
        uid: "new",
        spec: &spec,
        reopen: &reopen,
        command: Some(command),
        refusal: None,
    };
    leader.runs().retry(retried()).await.unwrap();
    assert_eq!(leader.runs().retry(retried()).await, Err(Error::Conflict));
    assert_eq!(store.commands().await_outcome(command, LEASE).await, Ok(Some(Outcome::Done)));
    assert_eq!(store.commands().commanded_names().await, Ok(vec![]));
    let queued = store.runs().by_uid("new").await.unwrap().unwrap();
    assert_eq!((queued.phase, queued.object_exists, queued.reopen), (Phase::Pending, true, Some(reopen)));

    leader.control().land(&Batch { unsealed: vec![ShardId(1)], ..Batch::default() }).await.unwrap();
    let mail: i64 = sql("SELECT COUNT(*) FROM shard_mail").one(store).await.unwrap().get(0).unwrap();
    assert_eq!((mail, store.records().shard(ShardId(1)).await.unwrap().unwrap().sealed), (0, false));
}

async fn a_large_runs_picture_is_small_and_closed(url: &str) {
    let fixture = Fixture::new(url).await;
    let run = fixture.start("a", 1).await;
    let row = |path: String, state, phase| {
        let node = Node { path: path.parse().unwrap(), state, phase, ..Node::default() };
        NodeWrite { node, live: false, data_changed: true }
    };
    let mut nodes = vec![row("0".into(), State::Fanout(Box::default()), Phase::Running)];
    for item in 0..500 {
        nodes.push(row(format!("0.{item}"), State::Dag, Phase::Running));
        nodes.push(match item {
            300 => row(format!("0.{item}.0"), State::Attempt(Box::default()), Phase::Failed),
            400 => row(format!("0.{item}.0"), State::Suspend { until: None }, Phase::Running),
            _ => row(format!("0.{item}.0"), State::Attempt(Box::default()), Phase::Succeeded),
        });
    }
    let mut head = Head::default();
    head.summary.nodes = 1001;
    head.summary.waits.insert(Wait::Suspended, Default::default());
    fixture.commit(Commit { run, shard: ShardId(1), head, nodes, ..Commit::default() }).await;

    assert_eq!(fixture.store.pictures().get(run, 1001).await.unwrap().unwrap().rows.len(), 1001);
    let excerpt = fixture.store.pictures().get(run, 300).await.unwrap().unwrap();
    let paths: BTreeSet<String> = excerpt.rows.iter().map(|row| row.path.to_string()).collect();
    let items =
        [0, 1, 2, 3, 4, 300, 400].into_iter().flat_map(|item| [format!("0.{item}"), format!("0.{item}.0")]);
    assert_eq!(paths, items.chain(["0".into()]).collect());
}

async fn a_picture_names_who_holds_the_lock_that_it_waits_for(url: &str) {
    let fixture = Fixture::new(url).await;
    let (holder, waiter) = (fixture.start("holder", 1).await, fixture.start("waiter", 2).await);
    fixture
        .leader
        .control()
        .land(&Batch { accounts: vec![holding(holder, ShardId(1))], ..Batch::default() })
        .await
        .unwrap();
    let mut head = Head::default();
    head.summary.locks.push(LockUse { locks: vec![mutex()], node_id: None, held: false });
    fixture.commit(Commit { run: waiter, shard: ShardId(2), head, ..Commit::default() }).await;

    let contended = fixture.store.pictures().get(waiter, 1).await.unwrap().unwrap().contended;
    assert_eq!((contended[0].held, contended[0].holders.as_slice()), (1, ["n/holder".to_owned()].as_slice()));
}
