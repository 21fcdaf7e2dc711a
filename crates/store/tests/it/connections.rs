//! Opening a database, transactions, and connections that break.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tiphys_loadtest::postgres::Postgres;
use tiphys_store::sql::sql;
use tiphys_store::{Error, SLOTS, Store, values};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::{ServerConfig, crypto};

on_both!(
    servers_that_start_at_once_migrate_once,
    a_schema_from_the_future_is_refused,
    a_dropped_or_failed_transaction_writes_nothing,
    rows_of_any_number_and_type_go_in_and_come_out,
);

async fn count(store: &Store, from: &str) -> i64 {
    sql(format!("SELECT COUNT(*) FROM {from}")).one(store).await.unwrap().get(0).unwrap()
}

async fn servers_that_start_at_once_migrate_once(url: &str) {
    let stores = futures::future::try_join_all((0..5).map(|_| Store::connect(url))).await.unwrap();
    assert!(stores.iter().all(|store| store.identity() == stores[0].identity()));
    assert_eq!(count(&stores[0], "slots").await, i64::from(SLOTS));
}

async fn a_schema_from_the_future_is_refused(url: &str) {
    let store = Store::connect(url).await.unwrap();
    sql("INSERT INTO migrations (version) VALUES (99)").run(&store).await.unwrap();
    let error = Store::connect(url).await.unwrap_err();
    assert!(matches!(&error, Error::Setup(cause) if cause.contains("schema version 99")), "{error}");
}

async fn a_dropped_or_failed_transaction_writes_nothing(url: &str) {
    let store = Store::connect(url).await.unwrap();
    let claim = || sql("UPDATE slots SET owner = 'w'");
    // More often than there are connections.
    for _ in 0..20 {
        claim().run(&mut store.begin().await.unwrap()).await.unwrap();
    }
    let mut tx = store.begin().await.unwrap();
    claim().run(&mut tx).await.unwrap();
    assert_eq!(sql("INSERT INTO slots (slot) VALUES (0)").run(&mut tx).await, Err(Error::Conflict));
    assert_eq!(tx.commit().await, Err(Error::Conflict));
    assert_eq!(count(&store, "slots WHERE owner IS NOT NULL").await, 0);
}

async fn rows_of_any_number_and_type_go_in_and_come_out(url: &str) {
    let store = Store::connect(url).await.unwrap();
    let row = |n: i64| (n, (n % 2 == 1).then(|| format!("'{{now}} ${n}")), vec![0, n as u8], n % 3 == 0);
    let rows = (0..75).map(row).map(|(n, text, bytes, flag)| values![n, text, bytes, flag]);
    let found = sql("SELECT * FROM {each n, t, b, f}").each(rows).all(&store).await.unwrap();
    let found = found.iter().map(|row| Ok((row.get(0)?, row.get(1)?, row.get(2)?, row.get(3)?)));
    assert_eq!(found.collect::<Result<Vec<_>, Error>>(), Ok((0..75).map(row).collect()));
}

#[tokio::test]
async fn a_bad_url_is_refused_at_once_and_without_its_password() {
    for url in
        ["mysql://u:hunter2@127.0.0.1/x", "postgres://u:hunter2@127.0.0.1:port/x", "sqlite:///no/such/x.db"]
    {
        let error = Store::connect(url).await.unwrap_err();
        assert!(matches!(&error, Error::Setup(cause) if !cause.contains("hunter2")), "{error}");
    }
}

#[tokio::test]
async fn a_silent_network_hangs_no_statement_and_uses_up_no_connections() {
    let Some(postgres) = Postgres::shared() else { return };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (server, proxy) = (postgres.address(), listener.local_addr().unwrap());
    let silent = Arc::new(AtomicBool::new(false));
    let swallow = silent.clone();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (mut from_client, mut to_client) = client.into_split();
            let (mut from_server, mut to_server) = TcpStream::connect(server).await.unwrap().into_split();
            let swallow = swallow.clone();
            tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
            tokio::spawn(async move {
                let mut buffer = [0; 4096];
                while let Ok(len @ 1..) = from_client.read(&mut buffer).await {
                    if swallow.load(Ordering::SeqCst) {
                        std::future::pending::<()>().await;
                    }
                    _ = to_server.write_all(&buffer[..len]).await;
                }
            });
        }
    });
    let url = postgres.create_database().unwrap().replace(&server.to_string(), &proxy.to_string());
    let store = Store::connect(&url).await.unwrap();
    for _ in 0..10 {
        silent.store(true, Ordering::SeqCst);
        let write = sql("UPDATE slots SET epoch = 1").timeout(Duration::from_millis(50)).run(&store).await;
        assert!(matches!(write, Err(Error::InDoubt(_))), "{write:?}");
        silent.store(false, Ordering::SeqCst);
        assert_eq!(count(&store, "slots").await, i64::from(SLOTS));
    }
}

/// Speaks TLS for a PostgreSQL that does not, as `db.test`. Returns its port and its certificate.
async fn serve_tls_for(server: SocketAddr) -> (u16, String) {
    let made = rcgen::generate_simple_self_signed(["db.test".into()]).unwrap();
    let config = ServerConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = config.with_single_cert(vec![made.cert.der().clone()], made.signing_key.into()).unwrap();
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let acceptor = acceptor.clone();
            tokio::spawn(async move {
                // PostgreSQL's request for TLS, and its yes.
                client.read_exact(&mut [0; 8]).await?;
                client.write_all(b"S").await?;
                let mut client = acceptor.accept(client).await?;
                tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await
            });
        }
    });
    (port, made.cert.pem())
}

#[tokio::test]
async fn a_database_on_another_host_is_verified_unless_its_url_says_otherwise() {
    let Some(postgres) = Postgres::shared() else { return };
    let (plain, (tls, certificate)) = (postgres.address().port(), serve_tls_for(postgres.address()).await);
    let authority = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&authority, certificate).unwrap();
    let trusted = format!("&sslrootcert={}", authority.path().display());
    let url = postgres.create_database().unwrap();
    for (host, port, more, refusal) in [
        ("db.test", plain, "", Some("does not support TLS")),
        ("db.test", plain, "&sslmode=disable", None),
        ("db.test", plain, "&sslmode=prefer", None),
        ("localhost", plain, "", None),
        ("db.test", tls, "", Some("UnknownIssuer")),
        ("db.test", tls, &trusted, None),
        ("other.test", tls, &trusted, Some("not valid for name")),
        ("db.test", tls, "&sslmode=require", None),
    ] {
        // With an address, the name is never looked up.
        let url = url.replace(&postgres.address().to_string(), &format!("{host}:{port}"));
        let url = format!("{url}?hostaddr=127.0.0.1{more}");
        match (Store::try_connect(&url).await, refusal) {
            (Ok(store), None) => assert_eq!(count(&store, "slots").await, i64::from(SLOTS)),
            (Err(Error::Unavailable(cause)), Some(refusal)) => {
                assert!(cause.contains(refusal) && cause.contains("sslrootcert=FILE"), "{url}: {cause}");
            }
            (result, _) => panic!("{url}: {result:?}"),
        }
    }
}
