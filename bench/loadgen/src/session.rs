//! One client's connection, and one exchange on it, in each protocol.

use std::cell::Cell;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use quinn::crypto::rustls::QuicClientConfig;
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UdpSocket};
use tokio::task::spawn_local;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::Resumption;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::{http1, loopback};

/// The name in the servers' certificates.
const HOST: &str = "localhost";
/// All of a process's read buffers together, so that a few downloads get big ones.
const BUFFERS: usize = 1 << 20;

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Http1,
    Http2,
    Http3,
    /// `body` bytes, sent and read back.
    Echo,
    /// The same after an HTTP upgrade. A proxy does not look at frames, so there are none.
    WebSocket,
    /// A datagram and its answer.
    Udp,
    /// Datagrams that wait for no answer. Answers are only counted.
    Flood,
}

/// A group of clients that are all alike.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    pub protocol: Protocol,
    port: u16,
    path: String,
    /// Bytes to send. Any makes an HTTP request a POST.
    body: usize,
    /// The server's certificate, for TLS. Every handshake is a full one.
    certificate: Option<String>,
    pub connections: usize,
    /// Requests in flight on each HTTP/2 or HTTP/3 connection.
    pub streams: usize,
    /// A new connection for each exchange.
    pub fresh: bool,
    /// Seconds after which an exchange has failed.
    pub patience: f64,
}

/// A [`Spec`], with what its sessions share.
pub struct Target {
    pub spec: Spec,
    pub flood_answers: Cell<u64>,
    tls: Option<Arc<ClientConfig>>,
    body: Bytes,
    http1_request: Vec<u8>,
    request: http::Request<()>,
}

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

pub enum Session {
    Http1(BufReader<Box<dyn Stream>>),
    Http2(h2::client::SendRequest<Bytes>),
    Http3(h3::client::SendRequest<h3_quinn::OpenStreams, Bytes>),
    Echo(BufReader<Box<dyn Stream>>),
    Udp(UdpSocket),
    Flood(Arc<UdpSocket>),
}

#[allow(deprecated, reason = "ring has no post-quantum algorithms, which loopback does not need")]
fn tls_config(certificate: &str, protocol: Protocol) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(certificate)?)?;
    // What browsers and OpenSSL 3.0 agree on. Other groups take several times as long.
    let kx_groups = vec![ring::kx_group::X25519];
    let provider = CryptoProvider { kx_groups, ..ring::default_provider() };
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    config.alpn_protocols = vec![match protocol {
        Protocol::Http2 => "h2".into(),
        Protocol::Http3 => "h3".into(),
        _ => "http/1.1".into(),
    }];
    Ok(Arc::new(config))
}

fn http1_head(method: &str, path: &str, headers: &str) -> Vec<u8> {
    format!("{method} {path} HTTP/1.1\r\nHost: {HOST}\r\nAccept-Encoding: gzip\r\n{headers}\r\n")
        .into_bytes()
}

impl Target {
    pub fn new(spec: Spec) -> Result<Self> {
        let body = Bytes::from(vec![b'x'; spec.body]);
        let (method, mut headers) = match spec.body {
            0 => ("GET", String::new()),
            length => ("POST", format!("Content-Length: {length}\r\n")),
        };
        if spec.fresh {
            headers += "Connection: close\r\n";
        }
        let tls = spec.certificate.as_ref().map(|file| tls_config(file, spec.protocol));
        let scheme = if tls.is_some() { "https" } else { "http" };
        let uri = format!("{scheme}://{HOST}{}", spec.path);
        Ok(Self {
            tls: tls.transpose()?,
            http1_request: [&http1_head(method, &spec.path, &headers), &body[..]].concat(),
            request: http::Request::builder().method(method).uri(uri).body(())?,
            flood_answers: Cell::new(0),
            body,
            spec,
        })
    }

    async fn stream(&self) -> Result<BufReader<Box<dyn Stream>>> {
        let tcp = TcpStream::connect(loopback(self.spec.port)).await?;
        tcp.set_nodelay(true)?;
        let stream: Box<dyn Stream> = match self.tls.clone() {
            Some(tls) => Box::new(TlsConnector::from(tls).connect(HOST.try_into()?, tcp).await?),
            None => Box::new(tcp),
        };
        Ok(BufReader::with_capacity((BUFFERS / self.spec.connections).max(1024), stream))
    }

    async fn datagrams(&self) -> Result<UdpSocket> {
        let socket = UdpSocket::bind(loopback(0)).await?;
        socket.connect(loopback(self.spec.port)).await?;
        Ok(socket)
    }

    async fn quic(&self) -> Result<Session> {
        let tls = self.tls.clone().context("HTTP/3 needs a certificate")?;
        let config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
        let endpoint = quinn::Endpoint::client(loopback(0))?;
        let connection = endpoint.connect_with(config, loopback(self.spec.port), HOST)?.await?;
        let (mut driver, sender) = h3::client::new(h3_quinn::Connection::new(connection)).await?;
        spawn_local(async move { driver.wait_idle().await });
        Ok(Session::Http3(sender))
    }

    pub async fn connect(&'static self) -> Result<Session> {
        Ok(match self.spec.protocol {
            Protocol::Http1 => Session::Http1(self.stream().await?),
            Protocol::Http2 => {
                let (sender, driver) = h2::client::handshake(self.stream().await?).await?;
                spawn_local(driver);
                Session::Http2(sender)
            }
            Protocol::Http3 => Box::pin(self.quic()).await?,
            Protocol::Echo => Session::Echo(self.stream().await?),
            Protocol::WebSocket => {
                let mut stream = self.stream().await?;
                let upgrade = "Connection: upgrade\r\nUpgrade: websocket\r\n";
                send(&mut stream, &http1_head("GET", &self.spec.path, upgrade)).await?;
                expect(http1::read_response(&mut stream).await?, 101)?;
                Session::Echo(stream)
            }
            Protocol::Udp => Session::Udp(self.datagrams().await?),
            Protocol::Flood => {
                let socket = Arc::new(self.datagrams().await?);
                let reader = socket.clone();
                spawn_local(async move {
                    while reader.recv(&mut [0]).await.is_ok() {
                        self.flood_answers.set(self.flood_answers.get() + 1);
                    }
                });
                Session::Flood(socket)
            }
        })
    }
}

async fn send(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<()> {
    stream.write_all(bytes).await?;
    Ok(stream.flush().await?)
}

fn expect(status: u16, wanted: u16) -> Result<()> {
    ensure!(status == wanted, "status {status}");
    Ok(())
}

impl Session {
    /// Another stream on the same connection, if the protocol has streams.
    pub fn share(&self) -> Option<Self> {
        match self {
            Self::Http2(sender) => Some(Self::Http2(sender.clone())),
            Self::Http3(sender) => Some(Self::Http3(sender.clone())),
            _ => None,
        }
    }

    /// Makes sure, as cheaply as the protocol allows, that the server has taken the connection.
    pub async fn greet(&mut self, target: &Target) -> Result<()> {
        match self {
            Self::Http1(stream) => {
                send(stream, &http1_head("GET", "/ok", "")).await?;
                expect(http1::read_response(stream).await?, 200)
            }
            _ => self.exchange(target).await,
        }
    }

    pub async fn exchange(&mut self, target: &Target) -> Result<()> {
        let body = &target.body;
        match self {
            Self::Http1(stream) => {
                send(stream, &target.http1_request).await?;
                let status = http1::read_response(stream).await?;
                if target.spec.fresh {
                    // The side that closes first keeps the port. How the server closes is no matter.
                    _ = tokio::io::copy_buf(stream, &mut tokio::io::sink()).await;
                }
                expect(status, 200)
            }
            Self::Http2(sender) => {
                std::future::poll_fn(|context| sender.poll_ready(context)).await?;
                let request = target.request.clone();
                let (response, mut upload) = sender.send_request(request, body.is_empty())?;
                if !body.is_empty() {
                    upload.send_data(body.clone(), true)?;
                }
                let (head, mut download) = response.await?.into_parts();
                while let Some(chunk) = download.data().await {
                    download.flow_control().release_capacity(chunk?.len())?;
                }
                expect(head.status.as_u16(), 200)
            }
            Self::Http3(sender) => {
                let exchange = async {
                    let mut stream = sender.send_request(target.request.clone()).await?;
                    if !body.is_empty() {
                        stream.send_data(body.clone()).await?;
                    }
                    stream.finish().await?;
                    let status = stream.recv_response().await?.status();
                    while stream.recv_data().await?.is_some() {}
                    expect(status.as_u16(), 200)
                };
                // This future is large, and would make every other protocol's so.
                Box::pin(exchange).await
            }
            Self::Echo(stream) => {
                send(stream, body).await?;
                http1::skip(stream, body.len() as u64).await
            }
            Self::Udp(socket) => {
                socket.send(body).await?;
                Ok(socket.recv(&mut [0]).await.map(drop)?)
            }
            Self::Flood(socket) => Ok(socket.send(body).await.map(drop)?),
        }
    }
}
