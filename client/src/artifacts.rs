//! Lists and downloads what a run's `save` steps have kept.

use std::fmt::Display;
use std::path::Path;

use leasehand_proto::v1;
use leasehand_tree::Links;
use tokio::sync::mpsc;

use crate::error::decode;
use crate::pipe::pipe;
use crate::retry::Effect;
use crate::source::classify;
use crate::stream::ArtifactReader;
use crate::stubs::rpc;
use crate::{Artifact, Client, Error, Fetched, Result};

impl Client {
    /// The artifacts that a run has saved so far, or has kept from the run that it resumes, in the order of their names.
    pub async fn artifacts(&self, run: impl Display) -> Result<Vec<Artifact>> {
        Ok(self.run_and_artifacts(&run.to_string()).await?.1)
    }

    /// Downloads an artifact. A tree's contents go into `dest`. A file becomes `dest`, or goes into it if that is a
    /// directory or ends in `/`.
    ///
    /// The files are written as by [`unpack`](Client::unpack), and nothing else in `dest` is removed.
    pub async fn download_artifact(&self, run: impl Display, name: &str, dest: impl AsRef<Path>) -> Result<Fetched> {
        self.download_artifact_with(&run.to_string(), name, dest, false, |_, _| {}).await
    }

    /// Like [`download_artifact`](Client::download_artifact), with the choice of following any link on the way to
    /// `dest`. `tell` gets the bytes so far, and the bytes in all.
    #[doc(hidden)]
    pub async fn download_artifact_with(
        &self,
        run: &str,
        name: &str,
        dest: impl AsRef<Path>,
        unsafe_links: bool,
        mut tell: impl FnMut(u64, u64),
    ) -> Result<Fetched> {
        let (run, artifacts) = self.run_and_artifacts(run).await?;
        let Some(artifact) = artifacts.iter().find(|artifact| artifact.name == name) else {
            let names: Vec<_> = artifacts.iter().map(|artifact| artifact.name.as_str()).collect();
            let names = if names.is_empty() { "none".into() } else { names.join(", ") };
            return Err(Error::NotFound(format!("run {run} has no artifact {name:?}; it has {names}")));
        };
        let (tree, dest, links) = (artifact.tree.clone(), dest.as_ref().to_owned(), Links::on_client(unsafe_links));
        let (mut reader, mut done, total) =
            (ArtifactReader::new(self, run, name.into()), 0, tree.size + artifact.bytes);
        let feed = |sender: mpsc::Sender<_>| async move {
            while let Some(piece) = reader.next().await.transpose()? {
                done += piece.len() as u64;
                tell(done, total);
                if sender.send(piece).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        let written = pipe(feed, move |pieces| leasehand_tree::artifact::unpack(pieces, &tree, &dest, links)).await?;
        let (dir, received) = written.map_err(|error| {
            let is_about_dest = matches!(error, leasehand_tree::Error::Refused { .. });
            let otherwise = if is_about_dest { Error::Invalid } else { Error::Protocol };
            classify(error, format_args!("cannot download artifact {name}: "), otherwise)
        })?;
        Ok(Fetched::new(dir, received))
    }

    /// The run's whole id, and its artifacts.
    async fn run_and_artifacts(&self, run: &str) -> Result<(String, Vec<Artifact>)> {
        let request = v1::ListArtifactsRequest { run: run.into() };
        let listing = self.session.unary(Effect::None, request, rpc!(artifacts.list_artifacts)).await?;
        Ok((listing.run, decode(listing.artifacts)?))
    }
}
