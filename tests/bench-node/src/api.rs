//! The HTTP API, driven as version 0.111 of Terraform's bpg/proxmox provider drives it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use drover_proto::NodeName;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Certificate, Client, Method};
use serde_json::Value;

use crate::Args;
use crate::site::{Image, Site};
use crate::work::{DISK, HARDWARE, Vm, Work, for_each};

/// Terraform's default parallelism.
pub const AT_ONCE: usize = 10;
const POLL: Duration = Duration::from_secs(1);
const TOKEN_VARIABLE: &str = "PROXMOX_VE_API_TOKEN";

type Form = [(&'static str, String)];

pub struct Token {
    pub user: String,
    pub name: String,
    pub secret: String,
}

impl Token {
    fn read(args: &Args) -> Result<Self> {
        Self::parse(&match &args.token_file {
            Some(file) => drover_proto::files::read_text(file)
                .with_context(|| format!("cannot read --token-file {}", file.display()))?,
            None => std::env::var(TOKEN_VARIABLE).ok().with_context(|| {
                format!("give an API token in --token-file or {TOKEN_VARIABLE}")
            })?,
        })
    }

    fn parse(text: &str) -> Result<Self> {
        let text = text.trim().trim_start_matches("PVEAPIToken=");
        let parts =
            text.rsplit_once('=').and_then(|(id, secret)| Some((id.rsplit_once('!')?, secret)));
        let ((user, name), secret) = parts
            .filter(|(_, secret)| !secret.is_empty() && text.chars().all(|c| c.is_ascii_graphic()))
            .context("the API token is not of the form USER@REALM!NAME=SECRET")?;
        Ok(Self { user: user.to_owned(), name: name.to_owned(), secret: secret.to_owned() })
    }
}

pub struct Api {
    client: Client,
    origin: String,
    /// The path of this node.
    node: String,
    pub token: Token,
}

impl Api {
    pub fn new(args: &Args, node: &NodeName) -> Result<Self> {
        let token = Token::read(args)?;
        ensure!(args.api.scheme() == "https", "--api must begin with https://");
        let bundle = std::fs::read(&args.ca)
            .with_context(|| format!("cannot read --ca {}", args.ca.display()))?;
        let certificates = Certificate::from_pem_bundle(&bundle).unwrap_or_default();
        ensure!(!certificates.is_empty(), "--ca {} holds no PEM certificate", args.ca.display());
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is our provider")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder()
            .tls_certs_only(certificates)
            .no_proxy()
            .connect_timeout(Duration::from_secs(10))
            .timeout(Duration::from_secs(120))
            .build()?;
        let origin = args.api.origin().ascii_serialization();
        Ok(Self { client, origin, node: format!("/nodes/{node}"), token })
    }

    async fn send(&self, method: Method, path: &str, form: &Form) -> Result<Value> {
        let Token { user, name, secret } = &self.token;
        let mut request = self
            .client
            .request(method.clone(), format!("{}/api2/json{path}", self.origin))
            .header("Authorization", format!("PVEAPIToken={user}!{name}={secret}"));
        if method != Method::GET {
            request = request.form(form);
        }
        let response = request.send().await?;
        let (status, body) = (response.status(), response.text().await?);
        ensure!(status.is_success(), "{method} {path}: {status} {}", body.trim());
        let mut body: Value = serde_json::from_str(&body).context("the answer is not JSON")?;
        Ok(body.get_mut("data").map(Value::take).unwrap_or_default())
    }

    async fn get(&self, path: &str) -> Result<Value> {
        self.send(Method::GET, path, &[]).await
    }

    /// Also makes sure that the API is this cluster's, since only here are the VMIDs known to be free.
    pub async fn version(&self) -> Result<String> {
        let asked = async {
            let certificates = self.get(&format!("{}/certificates/info", self.node)).await?;
            anyhow::Ok((self.get("/version").await?, certificates))
        };
        let (version, certificates) = asked.await.context("check --api, --ca and the token")?;
        let own = std::fs::read_to_string("/etc/pve/local/pve-ssl.pem")?;
        let mut listed = certificates.as_array().into_iter().flatten();
        ensure!(
            listed.any(|it| it["pem"].as_str().is_some_and(|pem| pem.trim() == own.trim())),
            "{} belongs to another cluster; give this node's API",
            self.origin
        );
        Ok(version["version"].as_str().unwrap_or("unknown").to_owned())
    }

    /// Waits for the task, if the call starts one: a look at once, and then one each second.
    async fn perform(&self, method: Method, path: &str, form: &Form) -> Result<()> {
        let Value::String(upid) = self.send(method, path, form).await? else { return Ok(()) };
        loop {
            let task = self.get(&format!("{}/tasks/{upid}/status", self.node)).await?;
            match task["exitstatus"].as_str() {
                _ if task["status"] == "running" => tokio::time::sleep(POLL).await,
                Some(end) if end == "OK" || end.starts_with("WARNINGS") => return Ok(()),
                end => bail!("task {upid} failed: {}", end.unwrap_or("no reason given")),
            }
        }
    }

    /// The provider repeats a change that timed out, at doubling intervals.
    async fn change(&self, path: &str, form: &Form, tries: u32) -> Result<()> {
        for failures in 0..tries - 1 {
            match self.perform(Method::PUT, path, form).await {
                Err(error) if error.to_string().contains("got timeout") => {
                    tokio::time::sleep(POLL * (1 << failures)).await;
                }
                result => return result,
            }
        }
        self.perform(Method::PUT, path, form).await
    }

    /// How both ways to make a VM end. The provider also looks up the disk's format and the pools.
    async fn resize_and_read_back(&self, vm: &str) -> Result<()> {
        let size = [("disk", "scsi0".to_owned()), ("size", DISK.to_owned())];
        self.change(&format!("{vm}/resize"), &size, 5).await?;
        self.get("/cluster/resources?type=vm").await?;
        self.get(&format!("{vm}/config")).await?;
        self.get(&format!("{vm}/status/current")).await.map(drop)
    }

    pub async fn make_clones(&self, work: &Work, vms: &[Vm]) -> Result<()> {
        let clone = format!("{}/qemu/{}/clone", self.node, work.template);
        for_each(vms, AT_ONCE, async |vm| {
            let path = format!("{}/qemu/{}", self.node, vm.vmid);
            let form =
                [("newid", vm.vmid.to_string()), ("name", vm.name.clone()), ("full", "0".into())];
            self.perform(Method::POST, &clone, &form).await?;
            // The provider's look for a lock, which a finished clone never has.
            self.get(&format!("{path}/status/current")).await?;
            let config = format!("{path}/config");
            self.get(&config).await?;
            self.change(&config, &settings(work, vm), 3).await?;
            self.get(&config).await?;
            self.resize_and_read_back(&path).await
        })
        .await
    }

    pub async fn import_each(&self, site: &Site, image: &Image, vms: &[Vm]) -> Result<()> {
        for_each(vms, AT_ONCE, async |vm| {
            let mut form = settings(&site.work, vm);
            form.extend(HARDWARE.map(|(key, value)| (key, value.to_owned())));
            form.extend([
                ("vmid", vm.vmid.to_string()),
                ("name", vm.name.clone()),
                ("scsi0", site.disk(&format!("0,import-from={}", image.volume))),
                ("scsi1", site.cloud_init_drive()),
                ("ciupgrade", "0".to_owned()),
            ]);
            self.perform(Method::POST, &format!("{}/qemu", self.node), &form).await?;
            self.resize_and_read_back(&format!("{}/qemu/{}", self.node, vm.vmid)).await
        })
        .await
    }
}

fn settings(work: &Work, vm: &Vm) -> Vec<(&'static str, String)> {
    let mut form = work.settings(vm);
    form.push(("sshkeys", utf8_percent_encode(&work.ssh_key, NON_ALPHANUMERIC).to_string()));
    form
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_read_as_people_save_it_and_never_quoted() {
        for text in
            ["root@pam!ci=s3cret", " root@pam!ci=s3cret\r\n", "PVEAPIToken=root@pam!ci=s3cret"]
        {
            let Token { user, name, secret } = Token::parse(text).unwrap();
            assert_eq!([user, name, secret], ["root@pam", "ci", "s3cret"]);
        }
        for text in ["", "s3cret", "root@pam=s3cret", "root@pam!ci=", "a!b=s3cret\nc!d=s3cret"] {
            assert!(!format!("{:#}", Token::parse(text).err().unwrap()).contains("s3cret"));
        }
    }
}
