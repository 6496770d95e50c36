//! Requests to the Hub: its redirects, its token, and trying again.

use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ureq::{ErrorKind, Response};
use url::Url;

use super::environment::{self, setting};
use crate::console::note;

pub const ATTEMPTS: usize = 5;
const REDIRECTS: usize = 8;
const LONGEST_WAIT: u64 = 300;
const LARGEST_DESCRIPTION: u64 = 256 << 20;

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

#[derive(Debug, thiserror::Error)]
#[error("cannot reach the Hub; check the network, or name what is on the disk: {0}")]
pub struct Unreachable(String);

/// What the Hub says of a file.
#[derive(Default)]
pub struct Listing {
    pub exists: bool,
    /// Whether the Hub itself says that there is none, and not just some server on the way.
    pub is_known_absent: bool,
    pub commit: Option<String>,
    pub size: Option<u64>,
    pub tag: String,
}

/// The client of one repository.
pub struct Client {
    endpoint: Url,
    token: Option<String>,
    /// The start of the path of each of its files: its id, after `datasets/` if it is one.
    repository: String,
    /// Once the server has answered, a refused connection is worth another try.
    has_answered: AtomicBool,
}

/// What one request is for.
#[derive(Clone, Copy)]
struct Request<'a> {
    method: &'a str,
    revision: &'a str,
    file: &'a str,
    start: u64,
    attempts: usize,
}

/// The seconds that a busy server asks for. The Hub's `RateLimit` reads `"resolvers";r=0;t=12`.
fn asked_wait(busy: &Response) -> Option<u64> {
    let limit = busy.header("ratelimit").filter(|_| busy.status() == 429).unwrap_or_default();
    let until_reset =
        limit.split([';', ',']).find_map(|part| part.trim().strip_prefix("t=")?.parse().ok());
    until_reset.or_else(|| busy.header("retry-after")?.parse().ok())
}

fn agent_for(url: &Url) -> Result<ureq::Agent> {
    let mut agent = ureq::builder()
        .timeout_connect(Duration::from_secs(20))
        .timeout_read(Duration::from_secs(300))
        .redirects(0);
    if let Some(proxy) = environment::proxy(url) {
        // Its address may hold a password, so it is not shown.
        let proxy = ureq::Proxy::new(proxy.replace("socks5h:", "socks5:"));
        agent = agent.proxy(
            proxy.map_err(|_| anyhow!("the proxy must be an http:// or socks5:// address"))?,
        );
    }
    Ok(agent.build())
}

impl Client {
    pub fn new(repository: String) -> Result<Self> {
        let endpoint = setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        let endpoint = Url::parse(&endpoint).ok().filter(Url::has_host);
        let token = environment::token()
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty());
        // The HTTP library's own refusal would print it.
        let is_plain = token.iter().flat_map(|own| own.bytes()).all(|own| own.is_ascii_graphic());
        ensure!(is_plain, "the Hugging Face token has characters that no token has");
        let endpoint = endpoint.context("HF_ENDPOINT is not a URL")?;
        Ok(Self { endpoint, token, repository, has_answered: false.into() })
    }

    fn url<'a>(&self, parts: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(parts);
        }
        url
    }

    fn url_of(&self, Request { revision, file, .. }: Request) -> Url {
        self.url(self.repository.split('/').chain(["resolve", revision]).chain(file.split('/')))
    }

    /// What the Hub's API says of the repository: its commit, its files and its card.
    pub fn describe(&self, revision: &str) -> Result<serde_json::Value> {
        let request = Request {
            method: "GET",
            revision,
            file: "the description",
            start: 0,
            attempts: ATTEMPTS,
        };
        let kind = (!self.repository.starts_with("datasets/")).then_some("models");
        let url = self.url(
            ["api"]
                .into_iter()
                .chain(kind)
                .chain(self.repository.split('/'))
                .chain(["revision", revision]),
        );
        let response = self.follow(url, request)?.pop().filter(|response| response.status() == 200);
        let response = response
            .with_context(|| format!("the Hub has no {} at {revision}", self.repository))?;
        let body = std::io::BufReader::new(response.into_reader().take(LARGEST_DESCRIPTION));
        serde_json::from_reader(body).context("the Hub's description of it is not JSON")
    }

    pub fn look_up(&self, revision: &str, file: &str, attempts: usize) -> Result<Listing> {
        let request = Request { method: "HEAD", revision, file, start: 0, attempts };
        let hops = self.follow(self.url_of(request), request)?;
        let first = |name: &str| hops.iter().find_map(|hop| hop.header(name));
        let last = hops.last().context("the Hub did not answer")?;
        let commit = first("x-repo-commit").filter(|own| is_hex(own, 40)).map(str::to_owned);
        if last.status() == 404 {
            let is_known_absent = last.header("x-error-code") == Some("EntryNotFound");
            return Ok(Listing { commit, is_known_absent, ..Listing::default() });
        }
        let own = |name: &str| last.header(name).filter(|_| last.status() == 200);
        let tag = first("x-linked-etag").or(own("etag")).unwrap_or_default();
        Ok(Listing {
            exists: true,
            is_known_absent: false,
            commit,
            size: first("x-linked-size").or(own("content-length")).and_then(|own| own.parse().ok()),
            tag: tag.trim_start_matches("W/").trim_matches('"').to_owned(),
        })
    }

    /// The file from the byte `wanted` on, or else from its start, with which of the two it is.
    pub fn fetch(&self, commit: &str, file: &str, wanted: u64) -> Result<(u64, impl Read + use<>)> {
        let request =
            Request { method: "GET", revision: commit, file, start: wanted, attempts: ATTEMPTS };
        let response = self.follow(self.url_of(request), request)?.pop();
        let response = response.context("the Hub did not answer")?;
        let range = response.header("content-range").unwrap_or_default();
        match response.status() {
            200 => Ok((0, response.into_reader())),
            206 if range.starts_with(&format!("bytes {wanted}-")) => {
                Ok((wanted, response.into_reader()))
            }
            206 | 416 if wanted > 0 => self.fetch(commit, file, 0),
            status => bail!("the Hub answers HTTP {status}"),
        }
    }

    /// Every response, up to the one that has the file or says that there is none.
    fn follow(&self, mut url: Url, request: Request) -> Result<Vec<Response>> {
        let (Request { method, revision, file, .. }, id) = (request, &self.repository);
        let mut hops = Vec::new();
        while hops.len() < REDIRECTS {
            let response = self.send(&url, request)?;
            let is_last = match (response.status(), response.header("x-error-code")) {
                (_, Some("RevisionNotFound")) => bail!("{id} has no revision {revision}"),
                (status @ (401 | 403), _) | (status, Some("RepoNotFound")) => bail!(
                    "the Hub refuses {id} (HTTP {status}): check the id, and set HF_TOKEN if it is gated"
                ),
                (200 | 206, _) if response.content_type() == "text/html" => {
                    bail!(
                        "the answer for {file} of {id} is a web page: check for a proxy or a login"
                    )
                }
                (200 | 206 | 404 | 416, _) => true,
                (301..=303 | 307 | 308, _) => {
                    let next = response.header("location").and_then(|next| url.join(next).ok());
                    url = next
                        .with_context(|| format!("the Hub redirects {file} of {id} to nowhere"))?;
                    // The store of large files may only serve a GET, and the Hub has said it all.
                    method == "HEAD"
                        && response.has("x-linked-etag")
                        && response.has("x-linked-size")
                }
                (status, _) => bail!("the Hub answers HTTP {status} for {file} of {id}"),
            };
            hops.push(response);
            if is_last {
                return Ok(hops);
            }
        }
        bail!("the Hub redirects {file} of {id} more than {REDIRECTS} times")
    }

    /// Waits and asks again while the server is busy, or the connection breaks.
    fn send(
        &self,
        url: &Url,
        Request { method, start, attempts, .. }: Request,
    ) -> Result<Response> {
        let mut request =
            agent_for(url)?.request_url(method, url).set("Accept-Encoding", "identity");
        if let Some(token) = self.token.as_ref().filter(|_| url.origin() == self.endpoint.origin())
        {
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.set("Range", &format!("bytes={start}-"));
        }
        let mut attempt = 0;
        loop {
            attempt += 1;
            let (may_retry, outcome) = (attempt < attempts, request.clone().call());
            let is_answer = !matches!(outcome, Err(ureq::Error::Transport(_)));
            let was_there = self.has_answered.fetch_or(is_answer, Ordering::Relaxed);
            let asked = match outcome {
                Err(ureq::Error::Status(408 | 429 | 500..=599, busy)) if may_retry => {
                    asked_wait(&busy)
                }
                Ok(response) | Err(ureq::Error::Status(_, response)) => return Ok(response),
                Err(error) if may_retry && (was_there || error.kind() == ErrorKind::Io) => None,
                Err(error) => return Err(Unreachable(error.to_string()).into()),
            };
            let asked = asked.map(|seconds| seconds.min(LONGEST_WAIT));
            if let Some(seconds @ 1..) = asked {
                note!("the Hub is busy, and asks for a wait of {seconds} s");
            }
            std::thread::sleep(
                asked.map_or(Duration::from_millis(250 << attempt), Duration::from_secs),
            );
        }
    }
}
