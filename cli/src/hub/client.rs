//! Requests to the Hub: its redirects, its token, and trying again.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ureq::{ErrorKind, Response};
use url::Url;

pub const ATTEMPTS: usize = 5;
const REDIRECTS: usize = 8;

pub fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

#[derive(Debug, thiserror::Error)]
#[error("cannot reach the Hub; check the network, or name a folder as the model: {0}")]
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

pub struct Client {
    agent: ureq::Agent,
    endpoint: Url,
    token: Option<String>,
}

impl Client {
    pub fn new(token: Option<String>) -> Result<Self> {
        let endpoint = setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        let endpoint = Url::parse(&endpoint).ok().filter(Url::has_host);
        let token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        // The HTTP library's own refusal would print it.
        let is_plain = token.iter().flat_map(|own| own.bytes()).all(|own| own.is_ascii_graphic());
        ensure!(is_plain, "the Hugging Face token has characters that no token has");
        let agent = ureq::builder()
            .timeout_connect(Duration::from_secs(20))
            .timeout_read(Duration::from_secs(300))
            .redirects(0);
        Ok(Self {
            agent: agent.build(),
            endpoint: endpoint.context("HF_ENDPOINT is not a URL")?,
            token,
        })
    }

    pub fn look_up(&self, id: &str, revision: &str, file: &str) -> Result<Listing> {
        let hops = self.follow("HEAD", [id, revision, file], 0)?;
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
    pub fn fetch(
        &self,
        id: &str,
        commit: &str,
        file: &str,
        wanted: u64,
    ) -> Result<(u64, impl Read + use<>)> {
        let response = self.follow("GET", [id, commit, file], wanted)?.pop();
        let response = response.context("the Hub did not answer")?;
        let range = response.header("content-range").unwrap_or_default();
        match response.status() {
            200 => Ok((0, response.into_reader())),
            206 if range.starts_with(&format!("bytes {wanted}-")) => {
                Ok((wanted, response.into_reader()))
            }
            206 | 416 if wanted > 0 => self.fetch(id, commit, file, 0),
            status => bail!("the Hub answers HTTP {status}"),
        }
    }

    /// Every response, up to the one that has the file or says that there is none.
    fn follow(
        &self,
        method: &str,
        [id, revision, file]: [&str; 3],
        start: u64,
    ) -> Result<Vec<Response>> {
        let (mut url, mut hops) = (self.endpoint.clone(), Vec::new());
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty()
                .extend(id.split('/'))
                .extend(["resolve", revision])
                .extend(file.split('/'));
        }
        while hops.len() < REDIRECTS {
            let response = self.send(method, &url, start)?;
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
    fn send(&self, method: &str, url: &Url, start: u64) -> Result<Response> {
        let mut request = self.agent.request_url(method, url).set("Accept-Encoding", "identity");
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
            let may_retry = attempt < ATTEMPTS;
            let asked_wait = match request.clone().call() {
                Err(ureq::Error::Status(408 | 429 | 500..=599, busy)) if may_retry => {
                    busy.header("retry-after").and_then(|seconds| seconds.parse::<u64>().ok())
                }
                Ok(response) | Err(ureq::Error::Status(_, response)) => return Ok(response),
                Err(error) if may_retry && error.kind() == ErrorKind::Io => None,
                Err(error) => return Err(Unreachable(error.to_string()).into()),
            };
            let wait = asked_wait.map(|seconds| Duration::from_secs(seconds.min(300)));
            std::thread::sleep(wait.unwrap_or(Duration::from_millis(250 << attempt)));
        }
    }
}
