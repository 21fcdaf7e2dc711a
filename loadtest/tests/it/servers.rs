use std::net::TcpStream;

use http::Method;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use tiphys_loadtest::control_plane::{CONTROLLER, ControlPlane, UNPRIVILEGED};
use tiphys_loadtest::postgres::Postgres;

#[test]
fn postgres_keeps_its_commits_through_a_kill_and_stops_when_dropped() {
    let Some(postgres) = Postgres::for_test() else { return };
    let url = postgres.create_database().unwrap();
    postgres.sql(&url, "CREATE TABLE kept AS SELECT 7").unwrap();

    postgres.kill();
    assert!(postgres.sql(&url, "SELECT 1").is_err());
    postgres.restart().unwrap();
    assert_eq!(postgres.sql(&url, "TABLE kept").unwrap(), "7");
    assert!(postgres.sql(&postgres.create_database().unwrap(), "TABLE kept").is_err());

    let (address, log) = (postgres.address(), postgres.log());
    drop(postgres);
    assert!(TcpStream::connect(address).is_err());
    assert!(!log.exists());
}

#[tokio::test]
async fn the_control_plane_serves_our_crds_and_tells_its_users_apart() {
    let Some(cluster) = ControlPlane::shared() else { return };
    let namespace = cluster.create_namespace().unwrap();
    for plural in ["workflows", "workflowtemplates", "clusterworkflowtemplates", "cronworkflows"] {
        cluster.request(Method::GET, &format!("/apis/argoproj.io/v1alpha1/{plural}"), None).unwrap();
    }

    let pods = async |user| {
        let client = cluster.client(user).await.unwrap();
        Api::<Pod>::namespaced(client, &namespace).list(&Default::default()).await
    };
    assert!(pods(CONTROLLER).await.is_ok());
    assert!(matches!(pods(UNPRIVILEGED[0]).await, Err(kube::Error::Api(status)) if status.code == 403));
}
