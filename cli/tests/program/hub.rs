//! Downloads, from a mock of the Hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use sha2::Digest;

use crate::support::{Place, assert_has, test_data};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "model.safetensors";
const USE: &str = "generate own/tiny --prompt a --max-tokens 1";

#[derive(Clone, Debug)]
struct Request {
    is_get: bool,
    path: String,
    start: usize,
    token: Option<String>,
}

impl Request {
    fn fetches(&self, file: &str) -> bool {
        self.is_get && self.path.ends_with(file)
    }
}

struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    /// The length that it claims.
    length: usize,
}

fn bare(status: u16, headers: &str) -> Reply {
    Reply { status, headers: headers.to_owned(), body: Vec::new(), length: 0 }
}

/// What the Hub would answer.
fn honest(request: &Request) -> Reply {
    let (name, commit) =
        (request.path.rsplit('/').next().unwrap(), format!("x-repo-commit: {COMMIT}\r\n"));
    let Ok(whole) = std::fs::read(test_data("models/llama").join(name)) else {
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
    }
}

struct Hub {
    url: String,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Hub {
    /// `change` may alter each honest reply.
    fn start(mut change: impl FnMut(&Request, &mut Reply) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), log: Arc::default() };
        let log = hub.log.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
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
                let Reply { status, headers, body, length } = reply;
                let head = format!(
                    "HTTP/1.1 {status} X\r\n{headers}content-length: {length}\r\nconnection: close\r\n\r\n"
                );
                let body = if request.is_get { &body[..] } else { &[] };
                log.lock().unwrap().push(request);
                let _ = stream.write_all(&[head.as_bytes(), body].concat());
            }
        });
        hub
    }

    fn honest() -> Self {
        Self::start(|_, _| {})
    }

    fn serve(&self, place: &mut Place) {
        place.variables.extend([("HF_ENDPOINT", self.url.clone()), ("HF_HUB_OFFLINE", "0".into())]);
    }

    fn place(&self) -> Place {
        let mut place = Place::new();
        self.serve(&mut place);
        place
    }

    fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.log.lock().unwrap())
    }
}

fn cached(place: &Place, kind: &str, file: &str) -> PathBuf {
    place.path(&format!("home/.cache/huggingface/hub/models--own--tiny/{kind}/{COMMIT}/{file}"))
}

#[test]
fn a_model_is_fetched_once_into_ordinary_files() {
    let hub = Hub::honest();
    let place = hub.place();
    assert_eq!(place.run(USE), place.run(&USE.replace("own/tiny", "model")));
    let permissions = |path: PathBuf| path.metadata().unwrap().permissions();
    assert_eq!(
        permissions(cached(&place, "snapshots", WEIGHTS)),
        permissions(place.path("model/config.json"))
    );
    assert!(cached(&place, ".no_exist", "tokenizer.model").exists() && !hub.requests().is_empty());
    place.run(USE);
    assert!(hub.requests().is_empty());
}

#[test]
fn a_bad_answer_is_never_cached() {
    type Fault = fn(&mut Reply);
    let faults: [(Fault, &str); 6] = [
        (|reply| reply.body.clear(), "cut short"),
        (|reply| (reply.body, reply.length) = (Vec::new(), 0), "cut short"),
        (|reply| *reply = bare(204, ""), "HTTP 204"),
        (|reply| *reply = bare(302, ""), "to nowhere"),
        (|reply| reply.headers += "content-type: text/html\r\n", "a web page"),
        (|reply| reply.body[200] ^= 1, "its hash is"),
    ];
    for (fault, cause) in faults {
        for file in [WEIGHTS, "config.json"] {
            let broken = Hub::start(move |request, reply| {
                if request.fetches(file) {
                    fault(reply);
                }
            });
            let mut place = broken.place();
            place.refuses(USE, cause);
            assert!(!cached(&place, "snapshots", file).exists());
            Hub::honest().serve(&mut place);
            place.run(USE);
        }
    }
}

#[test]
fn a_mirror_without_hashes_works_but_its_pages_are_not_taken_for_files() {
    let mirror = |is_broken: bool| {
        Hub::start(move |request, reply| {
            reply.headers = format!("x-repo-commit: {COMMIT}\r\netag: W/\"abc\"\r\n");
            if is_broken && request.fetches("tokenizer.json") {
                reply.body.fill(b'<');
            }
        })
    };
    mirror(false).place().run(USE);
    mirror(true).place().refuses(USE, "it is not JSON");
}

#[test]
fn a_bare_404_is_not_recorded() {
    let hub = Hub::start(|request, reply| {
        if request.path.ends_with("tokenizer_config.json") {
            *reply = bare(404, "");
        }
    });
    let mut place = hub.place();
    place.run(USE);
    assert!(!cached(&place, ".no_exist", "tokenizer_config.json").exists());
    Hub::honest().serve(&mut place);
    place.run(USE);
    assert!(cached(&place, "snapshots", "tokenizer_config.json").exists());
}

#[test]
fn a_busy_server_is_asked_again_and_a_cut_download_goes_on() {
    let mut count = 0;
    let hub = Hub::start(move |request, reply| {
        count += 1;
        match count % 3 {
            1 => *reply = bare(429, "retry-after: 0\r\n"),
            2 => *reply = bare(503, "retry-after: 0\r\n"),
            _ if request.fetches(WEIGHTS) => reply.body.truncate(8000),
            _ => {}
        }
    });
    let place = hub.place();
    place.run(USE);
    let mut starts: Vec<_> =
        hub.requests().iter().filter(|own| own.fetches(WEIGHTS)).map(|own| own.start).collect();
    starts.dedup();
    assert_eq!(starts, [0, 8000, 16000]);
    assert!(
        std::fs::read(cached(&place, "snapshots", WEIGHTS)).unwrap()
            == place.bytes("model/model.safetensors")
    );
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let store = Hub::honest();
    let url = store.url.clone();
    let hub = Hub::start(move |request, reply| {
        if request.path.ends_with(WEIGHTS) {
            let linked = reply.headers.replace("etag", "x-linked-etag");
            *reply = bare(
                302,
                &format!(
                    "{linked}x-linked-size: {}\r\nlocation: {url}/{WEIGHTS}\r\n",
                    reply.length
                ),
            );
        }
    });
    let mut place = hub.place();
    place.write("secret", "hf_test\n");
    place.variables.push(("HF_TOKEN_PATH", place.path("secret").display().to_string()));
    place.run(USE);
    assert!(hub.requests().iter().all(|own| own.token.as_deref() == Some("hf_test")));
    assert!(matches!(store.requests()[..], [Request { token: None, is_get: true, .. }]));
}

#[test]
fn a_revision_the_cache_folder_and_offline_mode_are_honoured() {
    let hub = Hub::honest();
    let mut place = hub.place();
    place.variables.push(("XDG_CACHE_HOME", place.path("caches").display().to_string()));
    place.run(
        "finetune --model own/tiny --revision refs/pr/1 --steps 1 --save-every 1 --output out",
    );
    assert_eq!(hub.requests()[0].path, "/own/tiny/resolve/refs%2Fpr%2F1/config.json");
    let reference = "caches/huggingface/hub/models--own--tiny/refs/refs/pr/1";
    assert_eq!(place.text(reference), COMMIT);

    // The run keeps its commit when the branch moves.
    place.write(reference, "f".repeat(40));
    place.variables.push(("HF_HUB_OFFLINE", "1".into()));
    assert_has(&place.run("finetune --resume --output out --steps 2"), "resuming after step 1");
    place.refuses(USE, "HF_HUB_OFFLINE is set");
    place.refuses(&format!("{USE} --revision ../x"), "is not a branch");
    place.refuses("generate model --revision main", "is a folder");
    assert!(hub.requests().is_empty());
}
