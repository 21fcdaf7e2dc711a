//! What only S3 has. A stand-in server shows the requests themselves, and holds the keys that SeaweedFS cannot.

use std::net::Ipv4Addr;
use std::process::Command;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Body;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde_json::{Value, json};
use tiphys_loadtest::s3::S3;
use tiphys_loadtest::tools;

use crate::artifacts::with;
use crate::harness::{Pod, Server, read};

type Requests = Arc<Mutex<Vec<(String, HeaderMap)>>>;

/// Returns the server, the location of its bucket with no credentials, and what it has been asked.
fn stand_in(answer: fn(&str, &HeaderMap) -> Response) -> (Server, Value, Requests) {
    let requests = Requests::default();
    let seen = requests.clone();
    let server =
        Server::new(Router::new().fallback(async move |method: Method, uri: Uri, headers: HeaderMap| {
            let line = format!("{method} {uri}");
            let response = answer(&line, &headers);
            seen.lock().unwrap().push((line, headers));
            response
        }));
    let place = json!({"endpoint": server.url, "bucket": "b", "key": "k"});
    (server, place, requests)
}

fn with_keys(place: &Value) -> Value {
    let key = json!({"name": "s", "key": "word"});
    with(json!({"accessKeySecret": key, "secretKeySecret": key}), place)
}

fn pod(task: Value) -> Pod {
    Pod::new(task).with_secret(&json!({"metadata": {"name": "s"}, "stringData": {"word": "named\n"}}))
}

fn writer(place: &Value) -> Pod {
    pod(json!({"artifacts": [{"name": "a", "path": "a", "archive": {"none": {}}, "s3": place}], "mark": "m"}))
}

fn reader(place: &Value) -> Pod {
    pod(json!({"inputs": [{"artifact": {"name": "a", "path": "in", "s3": place}}]}))
}

#[test]
fn an_upload_is_signed_as_the_location_or_the_pod_says_and_never_as_the_step_does() {
    let (_server, place, requests) = stand_in(|_, _| ().into_response());
    let role = r#"{"AccessKeyId": "role", "SecretAccessKey": "x", "Token": "t", "Expiration": "2200-01-01T00:00:00Z"}"#;
    let identity = Server::new(Router::new().route("/role", get(role)));
    let sdk = with(json!({"useSDKCreds": true}), &place);
    for (place, signer) in [(with_keys(&sdk), "named"), (sdk, "variable"), (place, "role")] {
        let pod = writer(&place);
        let token = pod.path("token");
        std::fs::write(&token, "token").unwrap();
        let mut pod = pod
            .with("AWS_CONTAINER_CREDENTIALS_FULL_URI", format!("{}/role", identity.url))
            .with("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", token.display())
            .with("AWS_ACCESS_KEY_ID", "variable")
            .with("AWS_SECRET_ACCESS_KEY", "x");
        let words =
            ["AWS_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| (name, "step".into()));
        let urls = ["HTTP_PROXY", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]
            .map(|name| (name, identity.url.clone()));
        pod.step_env = [words, urls].concat();
        let ended = pod.shell("echo 1 > a; echo $AWS_ACCESS_KEY_ID; ls pod/handover").succeeded();
        assert_eq!(ended.stdout, "step\n");

        let (line, headers) = requests.lock().unwrap().pop().unwrap();
        let signature = headers["authorization"].to_str().unwrap();
        assert!(
            signature.contains(&format!("={signer}/")) && signature.contains("/us-east-1/"),
            "{signature}"
        );
        assert_eq!(line, "PUT /b/k");
        assert_eq!(
            [&headers["content-md5"], &headers["x-amz-meta-tiphys"]],
            ["sCYyTGkEsqnLS4jW1hyB0Q==", "m"]
        );
    }
}

#[test]
fn a_buckets_region_is_learnt_unless_it_is_stated() {
    let (_server, place, _) = stand_in(|_, headers| {
        let is_right = headers["authorization"].to_str().unwrap().contains("/eu-west-2/");
        let status = if is_right { StatusCode::OK } else { StatusCode::MOVED_PERMANENTLY };
        (status, [("x-amz-bucket-region", "eu-west-2")]).into_response()
    });
    writer(&with_keys(&place)).shell("echo 1 > a").succeeded();
    let stated = with(json!({"region": "us-west-1"}), &with_keys(&place));
    writer(&stated).shell("echo 1 > a").assert_says(64, "s3://b/k: the server answered 301");
}

fn listing(keys: &[&str], next: &str) -> Response {
    let entry = |key: &&str| {
        let size = usize::from(key.ends_with(char::is_numeric));
        format!(
            "<Contents><Key>{key}</Key><Size>{size}</Size><LastModified>2030-01-01T00:00:00.000Z</LastModified></Contents>"
        )
    };
    let entries: String = keys.iter().map(entry).collect();
    let rest =
        format!("<NextContinuationToken>{next}</NextContinuationToken><EncodingType>url</EncodingType>");
    format!("<ListBucketResult>{entries}{rest}</ListBucketResult>").into_response()
}

#[test]
fn a_folder_with_markers_and_doubled_slashes_is_read_and_a_key_that_climbs_is_refused() {
    let (_server, place, _) = stand_in(|line, _| match line.trim_start_matches("GET /b") {
        "/k//1" | "/k/sub/2" | "/k/a%20b//3" => "x".into_response(),
        query if query.ends_with("prefix=k%2F") => listing(&["k/", "k//1", "k/sub", "k/sub/"], "more"),
        query if query.ends_with("token=more") => listing(&["k/sub/2", "k/a+b//3", "k/hollow/"], ""),
        query if query.ends_with("prefix=bad%2F") => listing(&["bad/../../1"], ""),
        _ => StatusCode::NOT_FOUND.into_response(),
    });
    let read = reader(&with_keys(&place)).shell("cd in; cat 1 sub/2 'a b/3'; ls hollow").succeeded();
    assert_eq!(read.stdout, "xxx");
    let bad = with(with_keys(&place), &json!({"key": "bad"}));
    reader(&bad).init().assert_says(64, "s3://b/bad/../../1: the key leads out");
}

#[test]
fn a_download_that_breaks_off_goes_on_from_where_it_was() {
    let (_server, place, _) = stand_in(|_, headers| match headers.get("range") {
        Some(range) if range == "bytes=5-" => {
            (StatusCode::PARTIAL_CONTENT, [("etag", "1")], "second").into_response()
        }
        _ => {
            let chunks = futures::stream::unfold(true, async |is_first| {
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
                Some((if is_first { Ok("first") } else { Err("broken") }, false))
            });
            ([("etag", "1")], Body::from_stream(chunks)).into_response()
        }
    });
    assert_eq!(reader(&with_keys(&place)).shell("cat in").stdout, "firstsecond");
}

#[test]
fn a_new_bucket_is_made_and_a_customers_key_encrypts_over_tls_with_a_private_authority() {
    let (Some(_), Some(openssl)) = (tools::require("weed"), tools::require("openssl")) else { return };
    let folder = tempfile::tempdir().unwrap();
    let [certificate, key] = ["certificate", "key"].map(|name| folder.path().join(name));
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    let mut openssl = Command::new(openssl);
    tools::output(
        openssl.args(request.split_whitespace()).arg("-out").arg(&certificate).arg("-keyout").arg(&key),
    )
    .unwrap();
    let s3 = S3::start_with_tls(Ipv4Addr::LOCALHOST.into(), &certificate, &key).unwrap();

    let named = |key: &str| json!({"name": "more", "key": key});
    let more = json!({"metadata": {"name": "more"}, "stringData": {"ca": read(&certificate), "right": "a", "wrong": "b"}});
    let place = |ca: Value, password: &str| {
        let encryption = json!({"enableEncryption": true, "serverSideCustomerKeySecret": named(password)});
        let fields = json!({
            "bucket": "new-bucket", "key": "secret", "insecure": false, "createBucketIfNotPresent": {},
            "caSecret": ca, "encryptionOptions": encryption,
        });
        with(s3.location(), &fields)
    };
    let given = |pod: Pod| pod.with_secret(&s3.secret()).with_secret(&more);
    given(writer(&place(named("ca"), "right"))).shell("seq 1300000 > a").succeeded();
    given(reader(&place(named("ca"), "right"))).shell("seq 1300000 | cmp - in").succeeded();
    given(reader(&place(named("ca"), "wrong")))
        .init()
        .assert_says(64, "s3://new-bucket/secret: the server answered 40");
    // No outage, so it is not waited out.
    given(reader(&place(Value::Null, "right"))).init().assert_says(64, "certificate");
}
