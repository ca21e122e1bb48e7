//! `opweave serve`, through plain sockets. tests/clients has the clients that users have.

mod guards;
mod lifecycle;
mod requests;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use opweave_tests::plugin;
use serde_json::{Value, json};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);

/// A pipeline from `x` to `y` through one node.
fn single(operator: &str, attrs: &str) -> String {
    format!(
        "version = 1\noutputs.y = 'y'\ninputs.x = {{ type = 'f32', shape = ['batch'] }}\n\
         nodes.y = {{ op = '{operator}', inputs = ['x'], attrs = {{ {attrs} }} }}"
    )
}

fn folder_with(graph: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("g.toml"), graph).unwrap();
    fs::copy(plugin("probe"), folder.path().join("probe.so")).unwrap();
    folder
}

fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_millis(2));
    }
}

struct Server {
    child: Child,
    address: String,
    /// The command that it suggests for its first graph.
    example: String,
    folder: TempDir,
}

impl Server {
    /// Runs a line in a folder that has the graph as `g.toml`, and the plugin `probe.so`.
    fn start(graph: &str, line: &str) -> Self {
        Self::start_in(folder_with(graph), line)
    }

    fn start_in(folder: TempDir, line: &str) -> Self {
        let log = fs::File::create(folder.path().join("log")).unwrap();
        let mut command = crate::command(folder.path(), line);
        command.arg("--listen=127.0.0.1:0").stdout(Stdio::piped()).stderr(log);
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let (address, example) = (lines.next(), lines.next().unwrap_or_default());
        let mut server = Self { child, address: String::new(), example, folder };
        let address = address.unwrap_or_else(|| panic!("{}", server.log()));
        server.address = address.split(' ').nth(5).unwrap().trim_end_matches('.').into();
        server
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    fn signal(&self, signal: i32) {
        // SAFETY: it takes plain numbers, and the process is this test's child.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }

    fn connect(&self) -> Client {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Client(BufReader::new(stream))
    }

    /// `head` is a method and a path, and then a line for each header.
    fn ask(&self, head: &str, body: impl AsRef<[u8]>) -> Reply {
        self.connect().send(head, body).receive().unwrap()
    }

    fn infer(&self, x: f32) -> Reply {
        self.connect().offer(x).receive().unwrap()
    }

    /// The value of a sample on the page for Prometheus.
    fn metric(&self, name: &str) -> f64 {
        let page = self.ask("GET /metrics", "").body;
        let is_it = |line: &&str| line.starts_with(&format!("opweave_{name}"));
        page.lines().find(is_it).map_or(0.0, |it| it.rsplit(' ').next().unwrap().parse().unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

const INFER: &str = "POST /v2/models/g/infer";

fn request(x: f32) -> Value {
    json!({ "inputs": [{ "name": "x", "datatype": "FP32", "shape": [1], "data": [x] }] })
}

/// Its output has 24 MB.
const LARGE: &str = "version = 1\noutputs.y = 'y'\ninputs.x = { type = 'f32', shape = ['batch'] }\n\
    constants.size = { type = 'i64', value = [6_000_000] }\n\
    nodes.y = { op = 'Expand', inputs = ['x', 'size'] }";

fn binary_request() -> String {
    let mut request = request(0.0);
    request["parameters"] = json!({ "binary_data_output": true });
    request.to_string()
}

struct Client(BufReader<TcpStream>);

impl Client {
    /// The server may close the connection before it has read everything.
    fn write(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        _ = self.0.get_mut().write_all(bytes.as_ref());
        self
    }

    fn send(&mut self, head: &str, body: impl AsRef<[u8]>) -> &mut Self {
        let (mut lines, body) = (head.lines(), body.as_ref());
        let first = format!("{} HTTP/1.1", lines.next().unwrap());
        let usual = ["Host: localhost".into(), format!("Content-Length: {}", body.len())];
        let is_given =
            |line: &str| head.contains(&format!("\n{}", &line[..line.find(' ').unwrap()]));
        let usual = usual.iter().map(String::as_str).filter(|it| !is_given(it));
        let head: Vec<_> = [&*first].into_iter().chain(lines).chain(usual).collect();
        self.write([head.join("\r\n").as_bytes(), b"\r\n\r\n", body].concat())
    }

    fn offer(&mut self, x: f32) -> &mut Self {
        self.send(INFER, request(x).to_string())
    }

    /// `None` if the server has closed the connection.
    fn receive(&mut self) -> Option<Reply> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            match self.0.read_line(&mut head) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => panic!("no answer"),
                Err(_) | Ok(0) => return None,
                Ok(_) => {}
            }
        }
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |it| it.parse().unwrap())];
        self.0.read_exact(&mut body).unwrap();
        let body = String::from_utf8_lossy(&body).into();
        Some(Reply { status: head[9..12].parse().unwrap(), head, body })
    }
}

#[derive(Debug)]
struct Reply {
    status: u16,
    head: String,
    body: String,
}

impl Reply {
    fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("{self:?}"))
    }

    #[track_caller]
    fn y(&self) -> f32 {
        assert_eq!(self.status, 200, "{self:?}");
        self.json()["outputs"][0]["data"][0].as_f64().unwrap() as f32
    }

    #[track_caller]
    fn assert_refused(&self, status: u16, words: &str) {
        let has_words = self.json()["error"].as_str().is_some_and(|it| it.contains(words));
        assert!(self.status == status && has_words, "no {status} with {words:?}: {self:?}");
    }
}
