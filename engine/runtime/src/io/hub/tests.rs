//! Downloads from mock hubs on the loopback interface.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs, thread};

use parking_lot::Mutex;
use tempfile::{TempDir, tempdir};

use super::*;
use crate::base::ErrorKind;
use crate::io::testing::{assert_refused, names_in, write};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const REPOSITORY: &str = "models--me--model";

/// Answers each request by its first line, and keeps them all.
struct Server {
    url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// A connection stays open until the client closes it, so a short answer is a stall.
    fn start(answer: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let (log, answer) = (requests.clone(), Arc::new(answer));
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (log, answer) = (log.clone(), answer.clone());
                thread::spawn(move || {
                    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                    log.lock().push(head.join("\n"));
                    _ = stream.write_all(answer(&head[0]).as_bytes());
                    _ = stream.read(&mut [0]);
                });
            }
        });
        Self { url, requests }
    }

    /// A hub that holds `hello` under every name.
    fn hub() -> Self {
        Self::start(|request| file(request, COMMIT, "abc", 5, "hello"))
    }

    fn count(&self, text: &str) -> usize {
        self.requests.lock().iter().filter(|request| request.contains(text)).count()
    }
}

fn response(status: u16, headers: &[String], length: usize, body: &str) -> String {
    let headers: String = headers.iter().map(|header| header.clone() + "\r\n").collect();
    format!(
        "HTTP/1.1 {status} Mock\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n{body}"
    )
}

/// `HEAD` is told `size`, and `GET` is sent `body`.
fn file(request: &str, commit: &str, etag: &str, size: usize, body: &str) -> String {
    let headers = [format!("x-repo-commit: {commit}"), format!("etag: W/\"{etag}\"")];
    match request.starts_with("HEAD") {
        true => response(200, &headers, size, ""),
        false => response(200, &headers, body.len(), body),
    }
}

fn read_settings(variables: &[(&str, &str)]) -> Result<Settings> {
    Settings::read(|name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
}

fn settings(server: &Server) -> (Settings, TempDir) {
    let cache = tempdir().unwrap();
    let folder = cache.path().to_str().unwrap();
    let variables =
        [("HF_HUB_CACHE", folder), ("HF_ENDPOINT", &server.url), ("HF_TOKEN", "secret")];
    (Settings { first_pause: Some(Duration::ZERO), ..read_settings(&variables).unwrap() }, cache)
}

fn get(settings: &Settings, name: &str) -> Result<String> {
    Ok(fs::read_to_string(settings.fetch(&HubFile::parse(name)?)?).unwrap())
}

#[test]
fn variables_choose_the_cache() {
    let variables = [("HF_HUB_CACHE", "/a"), ("HF_HOME", "/b"), ("XDG_CACHE_HOME", "/c")];
    for (skipped, expected) in ["/a", "/b/hub", "/c/huggingface/hub"].into_iter().enumerate() {
        assert_eq!(read_settings(&variables[skipped..]).unwrap().cache, Path::new(expected));
    }
    assert!(read_settings(&[variables[0], ("HF_HUB_OFFLINE", "Yes")]).unwrap().offline);
    assert!(!read_settings(&[variables[0], ("HF_HUB_OFFLINE", "0")]).unwrap().offline);
    assert_refused(read_settings(&[("HF_HUB_DOWNLOAD_TIMEOUT", "x")]).map(drop), "is `x`");
}

#[test]
fn a_download_fills_the_standard_layout_and_is_not_repeated() {
    let server = Server::hub();
    let (settings, cache) = settings(&server);
    let repository = cache.path().join(REPOSITORY);
    write(&repository, "blobs/abc.killed.incomplete", "he");

    assert_eq!(get(&settings, "me/model/onnx/a b.onnx").unwrap(), "hello");
    assert_eq!(server.count("GET /me/model/resolve/main/onnx/a%20b.onnx "), 1);
    assert_eq!(names_in(repository.join("blobs")), ["abc"]);
    assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), COMMIT);
    let link = repository.join("snapshots").join(COMMIT).join("onnx/a b.onnx");
    assert_eq!(fs::read_link(link).unwrap(), Path::new("../../../blobs/abc"));

    assert_eq!(get(&settings, "me/model/onnx/a b.onnx").unwrap(), "hello");
    assert_eq!(get(&settings, &format!("me/model@{COMMIT}/onnx/a b.onnx")).unwrap(), "hello");
    assert_eq!((server.count("HEAD"), server.count("GET")), (2, 1));

    assert_eq!(get(&settings, "me/model@refs%2Fpr%2F1/copy").unwrap(), "hello");
    assert_eq!(
        (server.count("HEAD /me/model/resolve/refs%2Fpr%2F1/copy"), server.count("GET")),
        (1, 1)
    );
}

#[test]
fn offline_uses_only_the_cache() {
    let server = Server::hub();
    let (online, cache) = settings(&server);
    let offline = Settings { offline: true, ..online };
    let repository = cache.path().join(REPOSITORY);
    write(&repository, "refs/main", COMMIT);
    write(&repository, &format!("snapshots/{COMMIT}/a"), "cached");
    assert_eq!(get(&offline, "me/model/a").unwrap(), "cached");
    assert_refused(get(&offline, "me/model/b"), "HF_HUB_OFFLINE is set");
    assert_eq!(server.count("/"), 0);
}

#[test]
fn the_token_follows_redirects_only_within_the_hub() {
    let storage = Server::start(|_| response(200, &["etag: \"other\"".into()], 5, "hello"));
    let large = [
        format!("location: {}/signed", storage.url),
        format!("x-repo-commit: {COMMIT}"),
        "x-linked-etag: \"abc\"".into(),
        "x-linked-size: 5".into(),
    ];
    let hub = Server::start(move |request| match request.contains("/renamed") {
        true => response(302, &large, 0, ""),
        false => response(307, &["location: /renamed".into()], 0, ""),
    });
    let (settings, cache) = settings(&hub);
    assert_eq!(get(&settings, "me/model/a").unwrap(), "hello");
    assert_eq!(names_in(cache.path().join(REPOSITORY).join("blobs")), ["abc"]);
    assert_eq!(hub.count("Bearer secret"), 2);
    assert_eq!((storage.count("GET /signed"), storage.count("secret")), (1, 0));
}

#[test]
fn concurrent_callers_share_one_download() {
    let server = Server::hub();
    let (settings, _cache) = settings(&server);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(get(&settings, "me/model/a").unwrap(), "hello"));
        }
    });
    assert_eq!(server.count("GET"), 1);
}

#[test]
fn a_bad_answer_leaves_nothing_in_the_cache() {
    for (commit, etag, size, expected) in [
        (COMMIT, "abc", 6, "did not send the 6 bytes"),
        (COMMIT, "abc", 4, "did not send the 4 bytes"),
        (COMMIT, "../abc", 5, "cannot name a file"),
        ("../up", "abc", 5, "not a hash"),
    ] {
        let server = Server::start(move |request| file(request, commit, etag, size, "hello"));
        let (settings, cache) = settings(&server);
        let repository = cache.path().join(REPOSITORY);
        fs::create_dir_all(repository.join("blobs")).unwrap();
        assert_refused(get(&settings, "me/model/a"), expected);
        assert_eq!(names_in(&repository), ["blobs"]);
        assert!(names_in(repository.join("blobs")).is_empty());
    }
}

#[test]
fn refusals_say_what_to_do() {
    for (status, header, kind, expected) in [
        (404, "x-error-code: EntryNotFound", ErrorKind::InvalidInput, "no such file"),
        (401, "a: b", ErrorKind::InvalidInput, "needs HF_TOKEN"),
        (503, "a: b", ErrorKind::Unavailable, "503"),
        (200, "a: b", ErrorKind::Unavailable, "is this a hub?"),
        (302, "location: /again", ErrorKind::Unavailable, "too many redirects"),
    ] {
        let server = Server::start(move |_| response(status, &[header.into()], 0, ""));
        let (settings, _cache) = settings(&server);
        let result = get(&settings, "me/model/a");
        assert_eq!(result.as_ref().unwrap_err().kind(), kind);
        assert_refused(result, expected);
    }
}

#[test]
fn a_silent_server_times_out() {
    let midway = Server::start(|request| match request.starts_with("HEAD") {
        true => file(request, COMMIT, "abc", 5, ""),
        false => response(200, &[], 5, "he"),
    });
    for server in [Server::start(|_| String::new()), midway] {
        let (patient, _cache) = settings(&server);
        let hasty = Settings { timeout: Duration::from_millis(300), ..patient };
        assert_refused(get(&hasty, "me/model/a"), "timeout");
    }
}

/// A server that answers by the request's number too.
fn in_turn(answer: impl Fn(usize, &str) -> String + Send + Sync + 'static) -> Server {
    let turns = AtomicUsize::new(0);
    Server::start(move |request| answer(turns.fetch_add(1, Relaxed), request))
}

#[test]
fn a_cached_file_follows_its_branch_unless_the_server_is_out_of_reach() {
    let server = in_turn(|turn, request| match turn {
        0 | 1 => file(request, COMMIT, "abc", 5, "hello"),
        2 | 3 => file(request, &COMMIT.replace('0', "f"), "def", 5, "moved"),
        4 => response(503, &[], 0, ""),
        5 => String::new(),
        _ => response(404, &["x-error-code: EntryNotFound".into()], 0, ""),
    });
    let (settings, _cache) = settings(&server);
    assert_eq!(
        [(); 3].map(|()| get(&settings, "me/model/a").unwrap()),
        ["hello", "moved", "moved"]
    );
    let hasty = Settings { check_timeout: Duration::from_millis(500), ..settings.clone() };
    assert_eq!(get(&hasty, "me/model/a").unwrap(), "moved");
    assert_refused(get(&settings, "me/model/a"), "no such file");
    assert_eq!(get(&settings, &format!("me/model@{COMMIT}/a")).unwrap(), "hello");
}

#[test]
fn a_busy_server_is_asked_again() {
    let server = in_turn(|turn, request| match turn {
        0 => response(429, &["retry-after: 0".into()], 0, ""),
        2 => response(503, &[], 0, ""),
        _ => file(request, COMMIT, "abc", 5, "hello"),
    });
    assert_eq!(get(&settings(&server).0, "me/model/a").unwrap(), "hello");
}

#[test]
fn a_cut_body_is_resumed_whether_or_not_the_server_takes_ranges() {
    let part = response(206, &["content-range: bytes 2-4/5".into()], 3, "llo");
    for rest in [part, response(200, &[], 5, "hello")] {
        let server = in_turn(move |turn, request| match turn {
            0 | 1 => file(request, COMMIT, "abc", 5, "he"),
            _ => rest.clone(),
        });
        assert_eq!(get(&settings(&server).0, "me/model/a").unwrap(), "hello");
        assert_eq!(server.count("range: bytes=2-"), 1);
    }
}

#[test]
fn the_length_need_not_be_known_beforehand() {
    let server = Server::start(|request| {
        file(request, COMMIT, "abc", 777, "hello").replace("content-length: 777\r\n", "")
    });
    assert_eq!(get(&settings(&server).0, "me/model/a").unwrap(), "hello");
}

#[test]
fn a_saved_token_serves_unless_another_is_given() {
    let home = tempdir().unwrap();
    write(home.path(), "token", "saved\n");
    let home = ("HF_HOME", home.path().to_str().unwrap());
    let token = |other| read_settings(&[home, other]).unwrap().token;
    assert_eq!(token(("HF_TOKEN", "")).unwrap(), "saved");
    assert_eq!(token(("HF_TOKEN", "given")).unwrap(), "given");
    assert_eq!(token(("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")), None);
}
