//! Downloads from the Hugging Face Hub, into the cache that its other clients share.
//!
//! The `hf-hub` crate is not used: its light releases fail on mirrors that send no ETag with a
//! range request, and the current one brings some 300 crates.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use indicatif::{ProgressBar, ProgressStyle};

pub struct Repository {
    id: String,
    cache: PathBuf,
    /// Every file comes from one revision: the cached one, or else the latest.
    commit: String,
    token: Option<String>,
    agent: ureq::Agent,
}

fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Repository {
    /// Honours `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN` and a saved login.
    pub fn open(id: &str) -> Result<Self> {
        let default_home = || Some(std::env::home_dir()?.join(".cache/huggingface"));
        let home = setting("HF_HOME")
            .map(PathBuf::from)
            .or_else(default_home)
            .context("set HF_HOME to a folder for models")?;
        let models = setting("HF_HUB_CACHE").map_or(home.join("hub"), PathBuf::from);
        let agent = ureq::builder()
            .timeout_connect(Duration::from_secs(20))
            .timeout_read(Duration::from_secs(300))
            .redirect_auth_headers(ureq::RedirectAuthHeaders::SameHost);
        let mut repository = Self {
            id: id.to_owned(),
            cache: models.join(format!("models--{}", id.replace('/', "--"))),
            commit: "main".to_owned(),
            token: setting("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok()),
            agent: agent.build(),
        };
        let reference = repository.cache.join("refs/main");
        repository.commit = match fs::read_to_string(&reference) {
            Ok(commit) => commit.trim().to_owned(),
            Err(_) => {
                let response = repository.request("HEAD", "config.json")?;
                let response = response
                    .with_context(|| format!("the Hub has no model {id} with a config.json"))?;
                let is_commit = |text: &&str| {
                    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
                };
                let commit = response
                    .header("x-repo-commit")
                    .filter(is_commit)
                    .context("the Hub named no revision")?;
                store(&reference, &mut commit.as_bytes())?;
                commit.to_owned()
            }
        };
        Ok(repository)
    }

    /// `None` if the model has no such file.
    fn request(&self, method: &str, file: &str) -> Result<Option<ureq::Response>> {
        let (id, endpoint) =
            (&self.id, setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned()));
        let url = format!("{}/{id}/resolve/{}/{file}", endpoint.trim_end_matches('/'), self.commit);
        let mut request = self.agent.request(method, &url);
        if let Some(token) = &self.token {
            request = request.set("Authorization", &format!("Bearer {}", token.trim()));
        }
        match request.call() {
            Ok(response) => Ok(Some(response)),
            Err(ureq::Error::Status(404, _)) => Ok(None),
            Err(ureq::Error::Status(status @ (401 | 403), _)) => Err(anyhow!(
                "the Hub refuses {id} (HTTP {status}): check the id, and set HF_TOKEN if it is gated"
            )),
            Err(error) => Err(anyhow!(
                "cannot download {id}; check the network, or pass a folder as --model: {error}"
            )),
        }
    }

    /// `None` if the model has no such file. That is cached too, so a second run needs no network.
    pub fn get(&self, file: &str) -> Result<Option<PathBuf>> {
        let [path, absent] = ["snapshots", ".no_exist"]
            .map(|kind| self.cache.join(kind).join(&self.commit).join(file));
        if !path.is_file() && !absent.exists() {
            match self.request("GET", file)? {
                None => store(&absent, &mut std::io::empty())?,
                Some(response) => {
                    let size = response
                        .header("content-length")
                        .and_then(|size| size.parse().ok())
                        .unwrap_or(0);
                    let style =
                        ProgressStyle::with_template("{msg} {bar:30} {bytes}/{total_bytes}")?;
                    let bar =
                        ProgressBar::new(size).with_style(style).with_message(file.to_owned());
                    store(&path, &mut bar.wrap_read(response.into_reader()))?;
                }
            }
        }
        Ok(path.is_file().then_some(path))
    }
}

/// An interrupted download leaves no file under its final name.
fn store(path: &Path, source: &mut dyn std::io::Read) -> Result<()> {
    let mut write = || {
        let folder = path.parent().context("it has no folder")?;
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        std::io::copy(source, &mut file)?;
        anyhow::Ok(file.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot download to {}", path.display()))
}
