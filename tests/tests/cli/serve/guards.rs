//! Who may call, and what a caller may see or write.

use opweave_tests::plugin;

use super::{INFER, Server, folder_with, request, single};

#[test]
fn a_web_page_cannot_call_it() {
    let server = Server::start(&single("Neg", ""), "serve g.toml");
    let ask = |header| server.ask(&format!("{INFER}\n{header}"), request(1.0).to_string());
    ask("Origin: http://localhost").assert_refused(403, "web page");
    ask("Origin: null").assert_refused(403, "web page");
    ask("Host: localhost.example:8000").assert_refused(403, "only as localhost");
    assert_eq!(["Host: 127.0.0.1:1", "Host: [::1]"].map(|it| ask(it).y()), [-1.0; 2]);
}

#[test]
fn a_token_is_needed_for_all_but_probes() {
    let server = Server::start(&single("Neg", ""), "OPWEAVE_TOKEN=s3cret serve g.toml");
    assert!(server.example.contains("$OPWEAVE_TOKEN") && !server.example.contains("s3cret"));
    for head in [INFER, "GET /metrics", "GET /v2/models/g", "GET /v2/models/ready", "GET /v2"] {
        for wrong in ["", "\nAuthorization: Bearer s3cre", "\nAuthorization: Basic s3cret"] {
            server.ask(&format!("{head}{wrong}"), "").assert_refused(401, "Bearer");
        }
    }
    for probe in ["health/live", "health/ready", "models/g/ready"] {
        assert_eq!(server.ask(&format!("GET /v2/{probe}"), "").status, 200);
    }
    let head = format!("{INFER}\nHost: models.example\nAuthorization: Bearer s3cret");
    assert_eq!(server.ask(&head, request(1.0).to_string()).y(), -1.0);
}

#[test]
fn a_command_that_cannot_serve_safely_says_why() {
    let (folder, taken) =
        (folder_with(&single("ReduceSum", "")), Server::start(&single("Neg", ""), "serve g.toml"));
    for (line, words) in [
        ("serve g.toml --listen 0.0.0.0:0", "set OPWEAVE_TOKEN"),
        ("OPWEAVE_TOKEN=a serve g.toml --no-token", "leave out --no-token"),
        ("serve g.toml --listen 8000", "such as 127.0.0.1:8000"),
        (&format!("serve g.toml --listen {}", taken.address), "choose another with --listen"),
        ("serve g.toml g.toml --listen 127.0.0.1:0", "NAME=GRAPH"),
        ("serve g.toml --max-batch 2 --listen 127.0.0.1:0", "no rows to divide"),
        ("serve g.toml --timeout nan", "number of seconds"),
    ] {
        let (status, _, errors) = crate::opweave(folder.path(), line);
        assert!(status == 2 && errors.contains(words), "{line}: {errors}");
    }
}

#[test]
fn an_error_shows_no_option_of_a_plugin() {
    let graph = single("probe.Fail", "message = 'hunter2 is wrong for db://bob:tiger@host'");
    let options = "--option panic=db://bob:tiger@host --option journal=env:KEY";
    let options = format!("--plugin {} {options}", plugin("unruly").display());
    let server =
        Server::start(&graph, &format!("KEY=hunter2 serve g.toml --plugin probe.so {options}"));
    server.infer(1.0).assert_refused(503, "*** is wrong for ***");
    assert!(server.log().contains("*** is wrong for ***"), "{}", server.log());
}

#[test]
fn names_stay_text_in_metrics_and_logs() {
    let graph = single("probe.Fail", r#"message = "one\nerror: forged\u001b[2J""#);
    let server = Server::start(&graph, "serve a\"}\\\nb=g.toml --plugin probe.so");
    let reply = server.ask("POST /v2/models/a%22%7D%5C%0Ab/infer", request(1.0).to_string());
    reply.assert_refused(503, "one\nerror: forged");
    assert_eq!(server.metric(r#"requests_total{model="a\"}\\\nb",code="503"}"#), 1.0);
    let log = server.log();
    assert!(log.lines().count() == 1 && log.contains("forged") && !log.contains('\x1b'), "{log}");
    // A name that is not served makes no series.
    server.ask("POST /v2/models/stranger/infer", "").assert_refused(404, "stranger");
    assert!(!server.ask("GET /metrics", "").body.contains("stranger"));
}
