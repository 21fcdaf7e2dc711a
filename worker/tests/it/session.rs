//! The stream, against a leader that the test scripts.

use std::time::Duration;

use tiphys_model::{Epoch, Phase};
use tiphys_proto::v1::coordinator_server::{Coordinator, CoordinatorServer};
use tiphys_proto::v1::{self, Down, MailKind, Up, down, up};
use tiphys_store::sql::sql;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, TcpListenerStream};
use tonic::{Request, Response, Status, Streaming};

use crate::rig::{Rig, SLOT, fan_out};

struct Leader {
    secret: String,
    streams: mpsc::Sender<Stream>,
}

struct Stream {
    ups: Streaming<Up>,
    downs: mpsc::Sender<Result<Down, Status>>,
}

#[tonic::async_trait]
impl Coordinator for Leader {
    type SessionStream = ReceiverStream<Result<Down, Status>>;

    async fn session(
        &self,
        request: Request<Streaming<Up>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        tiphys_proto::authenticate(request.metadata(), &self.secret)?;
        let (downs, sent) = mpsc::channel(8);
        _ = self.streams.send(Stream { ups: request.into_inner(), downs }).await;
        Ok(Response::new(sent.into()))
    }
}

impl Stream {
    async fn send(&self, message: down::Message) {
        self.downs.send(Ok(message.into())).await.unwrap();
    }

    async fn until(&mut self, wanted: impl Fn(&up::Message) -> bool) {
        while !self.ups.message().await.unwrap().expect("more messages").message.is_some_and(|up| wanted(&up))
        {
        }
    }
}

/// Takes the leadership at a new address, and waits for the worker.
async fn lead(rig: &Rig) -> Stream {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (streams, mut opened) = mpsc::channel(1);
    let service = CoordinatorServer::new(Leader { secret: rig.store.identity().secret.clone(), streams });
    let server = tiphys_proto::server(None).unwrap().add_service(service);
    tokio::spawn(server.serve_with_incoming(TcpListenerStream::new(listener)));
    let take = sql("UPDATE leader SET url = $1, epoch = epoch + 1, expires_at = {now} + 3600000");
    take.bind(url).run(&rig.store).await.unwrap();
    let mut stream = opened.recv().await.unwrap();
    stream.until(|up| matches!(up, up::Message::Hello(hello) if hello.worker == "a")).await;
    stream
}

#[tokio::test]
async fn hints_alone_drive_a_worker_through_a_run_a_recall_a_new_leader_and_its_exit() {
    let story = async {
        let rig = Rig::new(None).await;
        rig.pods.cluster().quick = true;
        let worker = rig.start_worker("a", Duration::from_secs(3600)).await;
        let mut leader = lead(&rig).await;
        leader.until(|up| matches!(up, up::Message::Heartbeat(beat) if beat.database_reachable)).await;

        let slots = vec![v1::Lease::new(SLOT, Epoch(1))];
        let assignment = || down::Message::Assignment(v1::Assignment { slots: slots.clone() });
        let sealed =
            |up: &_| matches!(up, up::Message::Committed(hint) if hint.mail().eq([MailKind::Sealed]));
        rig.submit("found-by-the-scan", fan_out(1)).await;
        rig.move_slot("a").await;
        leader.send(assignment()).await;
        leader.until(sealed).await;

        let shard = rig.submit("woken", fan_out(1)).await;
        let shards = vec![v1::ShardMail::new(shard, SLOT, MailKind::Start)];
        leader.send(down::Message::Wake(v1::Wake { shards })).await;
        leader.until(sealed).await;
        assert_eq!(rig.ending(shard).await.phase, Phase::Succeeded);

        let handed_back = |up: &_| matches!(up, up::Message::HandBack(back) if back.slots == slots);
        leader.send(down::Message::Recall(v1::Recall { slots: slots.clone() })).await;
        leader.until(handed_back).await;

        // The new leader never heard of the hand-back.
        let mut successor = lead(&rig).await;
        successor.send(assignment()).await;
        successor.until(handed_back).await;

        rig.shutdown.cancel();
        successor.until(|up| matches!(up, up::Message::Leaving(_))).await;
        drop(successor);
        worker.await.unwrap();
    };
    tokio::time::timeout(Duration::from_secs(120), story).await.unwrap();
}
