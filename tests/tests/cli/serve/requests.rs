//! Good requests, and those that are malformed, too large or too slow.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::{INFER, LARGE, Server, binary_request, request, single, until};

#[test]
fn the_command_that_it_prints_works_whatever_the_names_and_sizes() {
    let name = "it's $(a) `b` \\\\ \\\"c\\\"";
    for shape in ["['batch', 2]", "['batch', 3, 'height', 'width']"] {
        let graph = format!(
            "version = 1\noutputs.y = \"{name}\"\n\
             inputs.\"{name}\" = {{ type = 'f32', shape = {shape} }}"
        );
        let server = Server::start(&graph, "serve '$(x)'?=g.toml");
        let mut shell = Command::new("sh");
        let output = shell.env("no_proxy", "*").args(["-c", &server.example]).output().unwrap();
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(answer["model_name"], "'$(x)'?", "{answer}");
        assert_eq!(answer["outputs"][0]["data"][1], 1.0);
    }
}

#[test]
fn a_malformed_request_is_told_its_fault_and_the_next_one_works() {
    let server = Server::start(&single("Neg", ""), "serve g.toml");
    let with = |key: &str, value: Value| {
        let mut request = request(1.0);
        request["inputs"][0][key] = value;
        request.to_string()
    };
    let mut client = server.connect();
    for (body, words) in [
        (String::new(), "JSON is wrong"),
        ("{}".into(), "missing field `inputs`"),
        (r#"{"inputs": []}"#.into(), "`x`"),
        (with("name", json!("z")), "`z`"),
        (with("datatype", json!("FLOAT")), "FLOAT"),
        (with("shape", json!([2])), "input `x`"),
        (with("shape", json!([1, 1])), "must be f32 [batch], not f32 [1, 1]"),
        (with("shape", json!([-1])), "input `x`"),
        (with("shape", json!([1_u64 << 40])), "input `x`"),
        (with("shape", json!([1_u64 << 62, 1_u64 << 62])), "input `x`"),
        (with("data", json!([1, 2])), "input `x`"),
        (
            with("data", json!([[1, 2], [3]])).replace("[1]", "[3]"),
            "a list in `data` has 2 elements",
        ),
        (request(1.0).to_string().replace("1.0", "NaN"), r#"write "NaN""#),
        (with("data", json!(["one"])), "input `x`"),
        (with("data", json!([null])), "input `x`"),
        (request(1.0).to_string().replace("[1.0]", &"[".repeat(20_000)), "JSON is wrong"),
        (with("parameters", json!({ "shared_memory_region": "a" })), "not supported"),
    ] {
        client.send(INFER, body).receive().unwrap().assert_refused(400, words);
        assert_eq!(client.offer(2.0).receive().unwrap().y(), -2.0);
    }
    for (head, status, words) in [
        ("POST /v2/models/h/infer", 404, r#"there is no model "h"; there are ["g"]"#),
        ("POST /v2/models/g/versions/2/infer", 404, "only the version 1"),
        ("POST /v2/repository/models/g/load", 404, "not supported"),
        ("GET /v2/models/g/infer", 405, "POST"),
        (&format!("{INFER}\nInference-Header-Content-Length: 9999"), 400, "longer than the body"),
        (&format!("{INFER}\nContent-Encoding: gzip"), 400, "cannot decompress"),
        (&format!("{INFER}\nContent-Encoding: br"), 415, "gzip or deflate"),
    ] {
        server.ask(head, request(1.0).to_string()).assert_refused(status, words);
    }
    assert_eq!(server.connect().write("\0 nonsense\r\n\r\n").receive().unwrap().status, 400);
    assert_eq!(server.ask(INFER, format!("\u{feff}{}\r\n", request(3.0))).y(), -3.0);
}

#[test]
fn a_request_that_is_too_large_is_refused_before_it_has_arrived() {
    let server = Server::start(&single("Neg", ""), "serve g.toml --max-body 64KiB");
    let claim = format!("{INFER}\nContent-Length: 1000000000000");
    server.ask(&claim, "").assert_refused(413, "--max-body");

    let mut client = server.connect();
    client.write(format!("{INFER} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"));
    client.write(format!("10001\r\n{}\r\n", " ".repeat(0x10001)));
    client.receive().unwrap().assert_refused(413, "--max-body");

    let file = server.folder.path().join("spaces");
    fs::write(&file, " ".repeat(10 << 20)).unwrap();
    let packed = Command::new("gzip").arg("-c").arg(file).output().unwrap().stdout;
    let reply = server.ask(&format!("{INFER}\nContent-Encoding: gzip"), packed);
    reply.assert_refused(413, "decompressed");

    let header = format!("GET /v2\nX-Long: {}", "a".repeat(200_000));
    assert!(server.connect().send(&header, "").receive().is_none_or(|it| it.status == 431));
    assert_eq!(server.infer(1.0).y(), -1.0);
}

#[test]
fn slow_and_idle_clients_are_closed() {
    let server = Server::start(&single("Neg", ""), "serve g.toml --idle-timeout 0.3");
    let [mut silent, mut in_headers, mut in_body] = [(); 3].map(|()| server.connect());
    in_body.send(&format!("{INFER}\nContent-Length: 100"), "{");
    // A trickle of bytes does not keep it open.
    in_headers.write("GET /v2 HTTP/1.1\r\nX-Slow: ");
    until(|| std::io::Write::write(in_headers.0.get_mut(), b"a").is_err());
    in_body.receive().unwrap().assert_refused(408, "--idle-timeout");
    assert!(silent.receive().is_none());
}

#[test]
fn bodies_in_flight_take_bounded_memory_and_probes_still_get_through() {
    let server = Server::start(&single("Neg", ""), "serve g.toml --max-body 16MiB");
    let (head, body) = (format!("{INFER}\nContent-Length: {}", 16 << 20), vec![b' '; 15 << 20]);
    let start = |sent: usize| {
        let mut client = server.connect();
        client.send(&head, &body);
        until(|| server.metric("request_bytes") >= (sent * body.len()) as f64);
        client
    };
    let holders = [1, 2, 3, 4].map(start);
    server.ask(&head, &body).assert_refused(429, "memory");
    assert_eq!(server.ask("GET /v2/health/ready", "").status, 200);
    drop(holders);
    until(|| server.metric("request_bytes") == 0.0);
}

#[test]
fn a_full_queue_refuses_at_once_and_a_client_that_leaves_cancels_its_run() {
    let line = "serve g.toml --plugin probe.so --concurrency 1 --max-queue 1 --timeout 9999";
    let server = Server::start(&single("probe.Sleep", "ms = 9_999_000"), line);
    let [mut running, mut queued] = [(); 2].map(|()| server.connect());
    running.offer(1.0);
    until(|| server.metric("running_batches") == 1.0);
    queued.offer(2.0);
    until(|| server.metric("queued_requests") == 1.0);
    let refusal = server.infer(3.0);
    refusal.assert_refused(429, "the queue is full");
    assert!(refusal.head.contains("retry-after"));

    drop((queued, running));
    until(|| server.metric("running_batches") + server.metric("pending_operations") == 0.0);
    until(|| server.metric(r#"requests_total{model="g",code="499"}"#) == 2.0);
    let mut hurried = request(1.0);
    hurried["parameters"] = json!({ "timeout": 20_000 });
    server.ask(INFER, hurried.to_string()).assert_refused(504, "deadline");
}

#[test]
fn an_input_that_grows_and_responses_that_nobody_reads_stay_within_the_limits() {
    let server = Server::start(LARGE, "serve g.toml --max-body 16KiB");
    let mut narrow = request(1.0);
    narrow["inputs"][0] =
        json!({ "name": "x", "datatype": "UINT8", "shape": [5000], "data": vec![1; 5000] });
    server.ask(INFER, narrow.to_string()).assert_refused(413, "input `x`, as f32 [batch],");

    let mut clients = [(); 5].map(|()| server.connect());
    clients.iter_mut().for_each(|client| _ = client.send(INFER, binary_request()));
    let count = |code| server.metric(&format!(r#"requests_total{{model="g",code="{code}"}}"#));
    until(|| count(200) + count(429) + count(503) == 5.0);
    assert!(count(200) >= 1.0 && server.metric("request_bytes") <= f64::from(64 << 20));
}
