//! A mock of the Hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sha2::Digest;

use crate::support::{Place, test_data};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const WEIGHTS: &str = "model.safetensors";

#[derive(Clone, Debug)]
pub struct Request {
    pub is_get: bool,
    pub path: String,
    pub start: usize,
    pub token: Option<String>,
}

impl Request {
    pub fn fetches(&self, file: &str) -> bool {
        self.is_get && self.path.ends_with(file)
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: String,
    pub body: Vec<u8>,
    /// The length that it claims.
    pub length: usize,
    /// How long the server then refuses every connection.
    pub absence: Duration,
}

pub fn bare(status: u16, headers: &str) -> Reply {
    Reply {
        status,
        headers: headers.to_owned(),
        body: Vec::new(),
        length: 0,
        absence: Duration::ZERO,
    }
}

/// What the Hub would answer for the tiny model.
fn honest(request: &Request) -> Reply {
    let name = request.path.rsplit('/').next().unwrap();
    file(request, std::fs::read(test_data("models/llama").join(name)).ok())
}

/// What it would answer for a file with these contents, or for none.
pub fn file(request: &Request, contents: Option<Vec<u8>>) -> Reply {
    let (name, commit) =
        (request.path.rsplit('/').next().unwrap(), format!("x-repo-commit: {COMMIT}\r\n"));
    let Some(whole) = contents else {
        return bare(404, &format!("{commit}x-error-code: EntryNotFound\r\n"));
    };
    let hash = match name {
        WEIGHTS => sha2::Sha256::digest(&whole).to_vec(),
        _ => sha1::Sha1::digest([format!("blob {}\0", whole.len()).as_bytes(), &whole].concat())
            .to_vec(),
    };
    let tag: String = hash.iter().map(|byte| format!("{byte:02x}")).collect();
    let (start, size) = (request.start, whole.len());
    let headers =
        format!("{commit}etag: \"{tag}\"\r\ncontent-range: bytes {start}-{}/{size}\r\n", size - 1);
    Reply {
        status: if start > 0 { 206 } else { 200 },
        headers,
        body: whole[start..].to_vec(),
        length: size - start,
        absence: Duration::ZERO,
    }
}

pub struct Hub {
    pub url: String,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Hub {
    /// `change` may alter each honest reply.
    pub fn start(mut change: impl FnMut(&Request, &mut Reply) + Send + 'static) -> Self {
        let mut listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), log: Arc::default() };
        let log = hub.log.clone();
        std::thread::spawn(move || {
            while let Ok((mut stream, _)) = listener.accept() {
                let lines: Vec<_> = BufReader::new(&stream)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty())
                    .collect();
                let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
                let request = Request {
                    is_get: lines[0].starts_with("GET"),
                    path: lines[0].split(' ').nth(1).unwrap().to_owned(),
                    start: header("Range: bytes=")
                        .map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
                    token: header("Authorization: Bearer ").map(str::to_owned),
                };
                let mut reply = honest(&request);
                change(&request, &mut reply);
                let Reply { status, headers, body, length, absence } = reply;
                let head = format!(
                    "HTTP/1.1 {status} X\r\n{headers}content-length: {length}\r\nconnection: close\r\n\r\n"
                );
                let body = if request.is_get { &body[..] } else { &[] };
                log.lock().unwrap().push(request);
                let _ = stream.write_all(&[head.as_bytes(), body].concat());
                if !absence.is_zero() {
                    let address = listener.local_addr().unwrap();
                    drop((listener, stream));
                    std::thread::sleep(absence);
                    listener = TcpListener::bind(address).unwrap();
                }
            }
        });
        hub
    }

    pub fn honest() -> Self {
        Self::start(|_, _| {})
    }

    pub fn serve(&self, place: &mut Place) {
        place.variables.extend([("HF_ENDPOINT", self.url.clone()), ("HF_HUB_OFFLINE", "0".into())]);
    }

    pub fn place(&self) -> Place {
        let mut place = Place::new();
        self.serve(&mut place);
        place
    }

    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.log.lock().unwrap())
    }
}
