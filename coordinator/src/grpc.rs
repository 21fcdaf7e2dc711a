//! The workers' streams. What they carry is only hints, and signs of life.

use std::sync::Arc;
use std::time::Duration;

use tiphys_model::RunId;
use tiphys_proto::v1::coordinator_server::{Coordinator, CoordinatorServer};
use tiphys_proto::v1::up::Message;
use tiphys_proto::v1::{Down, Up};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::config::Config;
use crate::fleet::Fleet;
use crate::mail::MailboxHandle;
use crate::queues::Queues;

/// A worker can read our address in the database a moment before the term has begun.
const TERM_PATIENCE: Duration = Duration::from_secs(1);
const HELLO_PATIENCE: Duration = Duration::from_secs(10);

/// Where the workers' messages go during one term.
#[derive(Clone)]
pub(crate) struct Sessions {
    pub fleet: Arc<Fleet>,
    pub mailbox: Arc<MailboxHandle>,
    pub queues: Arc<Queues>,
    pub term_ended: CancellationToken,
}

/// `None` while this replica does not lead.
type Current = watch::Receiver<Option<Sessions>>;

/// Fails at once if the certificate or its key cannot be used.
pub(crate) fn server(
    config: &Config,
    listener: TcpListener,
    secret: String,
    current: Current,
) -> Result<impl Future<Output = Result<(), tonic::transport::Error>> + use<>, tonic::transport::Error> {
    let tls = config.tls.as_ref().map(|tls| (tls.certificate.as_slice(), tls.key.as_slice()));
    let router = tiphys_proto::server(tls)?.add_service(CoordinatorServer::new(Service { secret, current }));
    Ok(router.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))))
}

struct Service {
    secret: String,
    current: Current,
}

#[tonic::async_trait]
impl Coordinator for Service {
    type SessionStream = ReceiverStream<Result<Down, Status>>;

    async fn session(
        &self,
        request: Request<Streaming<Up>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        tiphys_proto::authenticate(request.metadata(), &self.secret)?;
        let mut current = self.current.clone();
        let sessions =
            timeout(TERM_PATIENCE, async { current.wait_for(Option::is_some).await.ok()?.clone() }).await;
        let sessions =
            sessions.ok().flatten().ok_or_else(|| Status::unavailable("this replica does not lead"))?;

        let mut stream = request.into_inner();
        let first = timeout(HELLO_PATIENCE, stream.message()).await.unwrap_or(Ok(None))?;
        let Some(Up { message: Some(Message::Hello(hello)) }) = first else {
            return Err(Status::invalid_argument("a session starts with a Hello"));
        };
        hello.check()?;
        tracing::info!(worker = hello.worker, version = hello.version, "a worker has connected");
        let (session, down) = sessions.fleet.join(&hello.worker);
        tokio::spawn(async move {
            sessions.term_ended.run_until_cancelled(listen(&sessions, &hello.worker, stream)).await;
            tracing::info!(worker = hello.worker, "a worker has disconnected");
            sessions.fleet.part(&hello.worker, session);
        });
        Ok(Response::new(ReceiverStream::new(down)))
    }
}

async fn listen(sessions: &Sessions, worker: &str, mut stream: Streaming<Up>) {
    while let Ok(Some(Up { message })) = stream.message().await {
        match message {
            Some(Message::Heartbeat(beat)) if beat.database_reachable => sessions.fleet.heard(worker),
            Some(Message::Leaving(_)) => sessions.fleet.leaving(worker),
            Some(Message::HandBack(back)) => {
                sessions.fleet.handed_back(worker, back.slots.iter().filter_map(|lease| lease.parts()));
            }
            Some(Message::Committed(committed)) => {
                if !committed.mail.is_empty() {
                    sessions.mailbox.notify_mail();
                }
                sessions.fleet.wake(committed.shards);
                for run in committed.runs {
                    sessions.queues.note_commit(RunId(run));
                }
            }
            Some(Message::Hello(_) | Message::Heartbeat(_)) | None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tiphys_proto::v1::coordinator_client::CoordinatorClient;
    use tonic::Code;

    use super::*;

    #[tokio::test]
    async fn a_peer_without_the_secret_is_refused_and_a_standby_sends_workers_away() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (_sender, current) = watch::channel(None);
        tokio::spawn(server(&Config::default(), listener, "right".into(), current).unwrap());
        let channel = tiphys_proto::endpoint(&url, None).unwrap().connect().await.unwrap();
        for (secret, code) in [("wrong", Code::Unauthenticated), ("right", Code::Unavailable)] {
            let request = tiphys_proto::authorized(tokio_stream::empty::<Up>(), secret).unwrap();
            let refusal = CoordinatorClient::new(channel.clone()).session(request).await.unwrap_err();
            assert_eq!(refusal.code(), code);
        }
    }
}
