//! A proxy before an [`S3Server`], which records what is asked and can act as a provider that lacks bulk deletes.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::s3::S3Server;

const NOT_IMPLEMENTED: &str = "<Error>\n<Code>NotImplemented</Code>\n</Error>";

/// Dropping it closes its port and its connections.
pub struct S3Front {
    endpoint: String,
    shared: Arc<Shared>,
    _accepting: JoinSet<()>,
}

#[derive(Default)]
struct Shared {
    heads: Mutex<Vec<String>>,
    refuses_bulk_deletes: AtomicBool,
}

impl S3Front {
    /// Begins by passing every request on.
    pub async fn start(server: &S3Server) -> S3Front {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let (shared, address, mut accepting) = (Arc::<Shared>::default(), server.address(), JoinSet::new());
        let own = shared.clone();
        accepting.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(converse(client, address.clone(), own.clone()));
            }
        });
        S3Front { endpoint, shared, _accepting: accepting }
    }

    /// The URL to give a client.
    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    /// The line and headers of each request so far, in lower case.
    pub fn request_heads(&self) -> Vec<String> {
        self.shared.heads.lock().unwrap().clone()
    }

    /// Answers `POST /BUCKET?delete` with 501 from now on.
    pub fn refuse_bulk_deletes(&self) {
        self.shared.refuses_bulk_deletes.store(true, Ordering::Relaxed);
    }

    /// Passes them on again.
    pub fn allow_bulk_deletes(&self) {
        self.shared.refuses_bulk_deletes.store(false, Ordering::Relaxed);
    }
}

/// Requests are passed on byte for byte, since their signatures cover the headers. The client states the length of
/// each body, and sends no request before it has the answer to the last.
async fn converse(mut client: TcpStream, server: String, shared: Arc<Shared>) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    let ((from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
    let until_a_refusal = async {
        let mut requests = BufReader::new(from_client);
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                if requests.read_line(&mut head).await? == 0 {
                    return Err(io::Error::from(io::ErrorKind::UnexpectedEof));
                }
            }
            let lower = head.to_ascii_lowercase();
            let length = lower.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut body = vec![0; length.unwrap_or(0)];
            requests.read_exact(&mut body).await?;
            let is_bulk_delete = lower.starts_with("post ") && lower.contains("?delete");
            shared.heads.lock().unwrap().push(lower);
            if is_bulk_delete && shared.refuses_bulk_deletes.load(Ordering::Relaxed) {
                return Ok(());
            }
            to_server.write_all(&[head.as_bytes(), &body].concat()).await?;
        }
    };
    tokio::select! {
        refused = until_a_refusal => refused?,
        closed = tokio::io::copy(&mut from_server, &mut to_client) => return closed.map(drop),
    }
    let head =
        format!("HTTP/1.1 501 Not Implemented\r\nConnection: close\r\nContent-Length: {}", NOT_IMPLEMENTED.len());
    to_client.write_all(format!("{head}\r\n\r\n{NOT_IMPLEMENTED}").as_bytes()).await
}
