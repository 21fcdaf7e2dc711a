//! The limits of docs/clients.md on watches and logs, at their real sizes.

use std::sync::LazyLock;

use axum::body::Bytes;
use tokio::io::AsyncReadExt;

use crate::server::{Server, eventually};

const ONE_LOG: &str = "/api/v1/workflows/ns/wf/log?podName=pod-0";
const ALL_LOGS: &str = "/api/v1/workflows/ns/wf/log?selector=!other&logOptions.follow=true";
const WATCH: &str = "/api/v1/workflow-events/ns";
const MIB: usize = 1 << 20;
const LINE_BYTES: usize = 4 << 10;

fn numbered_line(number: usize) -> String {
    format!("{number:0width$}", width = LINE_BYTES - 1)
}

#[tokio::test]
async fn a_log_is_read_only_as_fast_as_its_client_reads_and_loses_no_line() {
    let server = Server::start(1, |number| Some((numbered_line(number) + "\n").into())).await;
    let mut stalled = server.get(ONE_LOG).await;
    server.wait_for_open_logs(1).await;

    // This one's progress stands in for a clock: the other has had as many turns.
    let mut reading = server.get(ONE_LOG).await;
    for number in 0..8 * MIB / LINE_BYTES {
        assert_eq!(reading.next_log_line().await, numbered_line(number));
    }
    let taken = server.open_logs();
    assert!(taken[0] < MIB && taken[1] >= 8 * MIB, "{taken:?}");
    drop(reading);
    server.wait_for_open_logs(1).await;

    for number in 0..2 * MIB / LINE_BYTES {
        assert_eq!(stalled.next_log_line().await, numbered_line(number));
    }
    drop(stalled);
    server.wait_for_open_logs(0).await;
}

#[tokio::test]
async fn stalled_logs_are_closed_once_they_pass_the_budget_and_one_that_is_read_goes_on() {
    // Each counts twice while it is being sent, so six logs fit in the 112 MiB with their frames.
    static CHUNK: LazyLock<Bytes> =
        LazyLock::new(|| (numbered_line(0) + "\n").repeat(8 * MIB / LINE_BYTES).into());
    let server = Server::start(1, |_| Some(CHUNK.clone())).await;
    let mut stalled = Vec::new();
    for _ in 0..10 {
        stalled.push(server.get(ONE_LOG).await);
    }
    let mut reading = server.get(ONE_LOG).await;
    let mut read_on = async || {
        for _ in 0..MIB / LINE_BYTES {
            assert_eq!(reading.next_log_line().await.len(), LINE_BYTES - 1);
        }
    };
    eventually(async || {
        read_on().await;
        server.open_logs().len() <= 6
    })
    .await;
    read_on().await;
    assert!(server.open_logs().len() > 1, "those that fit were closed too");
    // The first has stalled for longest. Its answer ends with what was under way.
    let rest = stalled.remove(0).body.take(MIB as u64).read_to_end(&mut Vec::new()).await;
    assert!(rest.as_ref().map_or(true, |bytes| *bytes < MIB), "{rest:?}");
}

#[tokio::test]
async fn past_a_users_streams_the_answer_is_429_until_one_is_closed() {
    let server = Server::start(1, |_| None).await;
    let (mut logs, mut watches) = (Vec::new(), Vec::new());
    for _ in 0..2048 / 8 - 1 {
        logs.push(server.get(ONE_LOG).await);
    }
    for _ in 0..8 {
        watches.push(server.get(WATCH).await);
    }
    assert!(logs.iter().chain(&watches).all(|response| response.status == 200));
    for path in [ONE_LOG, WATCH] {
        let mut refused = server.get(path).await;
        assert_eq!(refused.status, 429, "{path}");
        let answer = refused.next_json().await;
        assert!(answer["message"].as_str().unwrap().contains("the limit is 2048"), "{answer}");
    }
    server.wait_for_open_logs(logs.len()).await;
    assert_eq!(server.get("/api/v1/workflows/ns/wf").await.status, 200);

    watches.pop();
    eventually(async || server.get(WATCH).await.status == 200).await;
    assert_eq!(server.get(ONE_LOG).await.status, 429);
    logs.pop();
    eventually(async || server.get(ONE_LOG).await.status == 200).await;
}

#[tokio::test]
async fn past_a_users_pods_each_further_log_is_left_out_with_a_note() {
    let server = Server::start(150, |_| None).await;
    let _earlier = [server.get(ALL_LOGS).await, server.get(ALL_LOGS).await];
    server.wait_for_open_logs(300).await;
    let mut last = server.get(ALL_LOGS).await;
    for _ in 0..50 {
        let note = last.next_log_line().await;
        assert!(note.contains("the limit is 400 pods"), "{note}");
    }
    assert_eq!(server.open_logs().len(), 400);
}
