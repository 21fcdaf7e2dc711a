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
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::Config;
use crate::term::Term;
use crate::workflows::Urgency;

/// A worker can read our address in the database a moment before the term has begun.
const TERM_PATIENCE: Duration = Duration::from_secs(1);
const HELLO_PATIENCE: Duration = Duration::from_secs(10);

type Terms = watch::Receiver<Option<Arc<Term>>>;

/// Fails at once if the certificate or its key cannot be used.
pub(crate) fn server(
    config: &Config,
    listener: TcpListener,
    secret: String,
    terms: Terms,
) -> Result<impl Future<Output = Result<(), tonic::transport::Error>> + use<>, tonic::transport::Error> {
    let tls = config.tls.as_ref().map(|tls| (tls.certificate.as_slice(), tls.key.as_slice()));
    let router = tiphys_proto::server(tls)?.add_service(CoordinatorServer::new(Service { secret, terms }));
    Ok(router.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))))
}

struct Service {
    secret: String,
    terms: Terms,
}

#[tonic::async_trait]
impl Coordinator for Service {
    type SessionStream = ReceiverStream<Result<Down, Status>>;

    async fn session(
        &self,
        request: Request<Streaming<Up>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        tiphys_proto::authenticate(request.metadata(), &self.secret)?;
        let mut terms = self.terms.clone();
        let term =
            timeout(TERM_PATIENCE, async { terms.wait_for(Option::is_some).await.ok()?.clone() }).await;
        let term = term.ok().flatten().ok_or_else(|| Status::unavailable("this replica does not lead"))?;

        let mut stream = request.into_inner();
        let first = timeout(HELLO_PATIENCE, stream.message()).await.unwrap_or(Ok(None))?;
        let Some(Up { message: Some(Message::Hello(hello)) }) = first else {
            return Err(Status::invalid_argument("a session starts with a Hello"));
        };
        hello.check()?;
        tracing::info!(worker = hello.worker, version = hello.version, "a worker has connected");
        let (session, down) = term.fleet.join(&hello.worker);
        tokio::spawn(async move {
            term.ended.run_until_cancelled(listen(&term, &hello.worker, stream)).await;
            tracing::info!(worker = hello.worker, "a worker has disconnected");
            term.fleet.part(&hello.worker, session);
        });
        Ok(Response::new(ReceiverStream::new(down)))
    }
}

async fn listen(term: &Term, worker: &str, mut stream: Streaming<Up>) {
    while let Ok(Some(Up { message })) = stream.message().await {
        match message {
            Some(Message::Heartbeat(beat)) if beat.database_reachable => term.fleet.heard(worker),
            Some(Message::Leaving(_)) => term.fleet.leaving(worker),
            Some(Message::HandBack(back)) => {
                term.fleet.handed_back(worker, back.slots.iter().filter_map(|lease| lease.parts()));
            }
            Some(Message::Committed(committed)) => {
                if !committed.mail.is_empty() {
                    term.desk.ring();
                }
                term.fleet.wake(committed.shards);
                for run in committed.runs {
                    term.workflows.nudge_run(RunId(run), Urgency::Progress);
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
        let (_current, terms) = watch::channel(None);
        tokio::spawn(server(&Config::default(), listener, "right".into(), terms).unwrap());
        let channel = tiphys_proto::endpoint(&url, None).unwrap().connect().await.unwrap();
        for (secret, code) in [("wrong", Code::Unauthenticated), ("right", Code::Unavailable)] {
            let request = tiphys_proto::authorized(tokio_stream::empty::<Up>(), secret).unwrap();
            let refusal = CoordinatorClient::new(channel.clone()).session(request).await.unwrap_err();
            assert_eq!(refusal.code(), code);
        }
    }
}
