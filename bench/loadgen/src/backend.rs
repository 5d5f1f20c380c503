//! An upstream that counts its connections, and an echo server for TCP and UDP.
//!
//! | The path ends in | The answer comes |
//! |---|---|
//! | `/slow` | After 2 to 4 ms |
//! | `/together` | With all the others that wait, once none has come for 20 ms |
//! | `/closing` | At once, and the connection is closed when it has been idle for 30 ms |
//! | anything else | At once. After `Upgrade`, the connection echoes |

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::{Commands, http1, loopback};

const ANSWER: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
const UPGRADED: &[u8] =
    b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n";
const LULL: Duration = Duration::from_millis(20);
const IDLE: Duration = Duration::from_millis(30);

fn listen(port: u16) -> Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    socket.bind(loopback(port))?;
    Ok(socket.listen(10_000)?)
}

async fn echo(mut stream: TcpStream) -> Result<()> {
    let (mut from, mut to) = stream.split();
    tokio::io::copy(&mut from, &mut to).await?;
    Ok(())
}

async fn answer(stream: TcpStream, next_batch: &Cell<Instant>) -> Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let head = http1::read_head(&mut stream).await?;
        let mut headers = [httparse::EMPTY_HEADER; http1::MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        request.parse(&head)?;
        http1::skip_body(&mut stream, request.headers).await?;
        if http1::header(request.headers, "upgrade").is_some() {
            stream.write_all(UPGRADED).await?;
            return echo(stream.into_inner()).await;
        }

        let path = request.path.and_then(|target| target.split('?').next());
        let name = path.and_then(|path| path.rsplit('/').next());
        match name {
            // tokio rounds a sleep up by a millisecond or so.
            Some("slow") => sleep(Duration::from_micros(fastrand::u64(1000..3000))).await,
            Some("together") => {
                next_batch.set(Instant::now() + LULL);
                while Instant::now() < next_batch.get() {
                    sleep_until(next_batch.get()).await;
                }
            }
            _ => {}
        }
        stream.write_all(ANSWER).await?;
        if name == Some("closing") {
            timeout(IDLE, stream.fill_buf()).await??;
        }
    }
}

async fn echo_datagrams(socket: UdpSocket) -> Result<()> {
    let mut datagram = [0; 2048];
    loop {
        let (length, peer) = socket.recv_from(&mut datagram).await?;
        socket.send_to(&datagram[..length], peer).await?;
    }
}

pub async fn serve(http_port: u16, echo_port: u16, mut commands: Commands) -> Result<()> {
    let (http, echoes) = (listen(http_port)?, listen(echo_port)?);
    let datagrams = echo_datagrams(UdpSocket::bind(loopback(echo_port)).await?);
    let next_batch = &*Box::leak(Box::new(Cell::new(Instant::now())));
    let mut connects = 0_u64;
    println!("0");

    tokio::pin!(datagrams);
    loop {
        // A connection's task ends with an error when nginx closes it, which is no fault.
        tokio::select! {
            accepted = http.accept() => {
                connects += 1;
                spawn_local(answer(accepted?.0, next_batch));
            }
            accepted = echoes.accept() => drop(spawn_local(echo(accepted?.0))),
            failure = &mut datagrams => return failure,
            command = commands.next_line() => match command? {
                Some(_) => println!("{connects}"),
                None => return Ok(()),
            },
        }
    }
}
