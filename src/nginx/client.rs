//! Finding whom a running handler works for, from outside that handler.
//!
//! nginx's log handlers print these fields, but they cannot be called at an arbitrary moment: the
//! request may be half made, and an event's log may be long freed. So everything here is read
//! through [`Memory`], and believed only where the structures point back at each other.

use std::fmt::{self, Display};
use std::mem::offset_of;
use std::sync::OnceLock;

use super::memory::{Memory, is_address};
use super::sys::{ngx_connection_t, ngx_event_t, ngx_listening_t, ngx_log_t, ngx_str_t};
use super::text::Text;

/// The most of a request line that is shown, and of any other field. A line of the log has room
/// for 2,048 bytes.
const REQUEST_LIMIT: usize = 300;
const FIELD_LIMIT: usize = 80;

/// An HTTP request, a stream session and a mail session all start with a signature and then
/// their client's connection.
const SESSION_CONNECTION: usize = size_of::<usize>();
const HTTP: u32 = u32::from_le_bytes(*b"HTTP");
const STREAM: u32 = u32::from_le_bytes(*b"STRM");
const MAIL: u32 = u32::from_le_bytes(*b"MAIL");

/// Where nginx's HTTP structures keep what a stall's report says of a request. All are offsets.
#[repr(C)]
#[derive(Clone, Copy)]
#[allow(non_camel_case_types)]
pub struct ngx_evcore_http_layout_t {
    /// Of `request` in `ngx_http_log_ctx_t`.
    pub log_request: usize,
    /// Of `current_request` in `ngx_http_log_ctx_t`.
    pub log_current_request: usize,
    /// Of `main` in `ngx_http_request_t`.
    pub main: usize,
    /// Of `request_line` in `ngx_http_request_t`.
    pub request_line: usize,
    /// Of `uri` in `ngx_http_request_t`.
    pub uri: usize,
    /// Of `headers_in.server` in `ngx_http_request_t`.
    pub host: usize,
    /// Of `srv_conf` in `ngx_http_request_t`.
    pub srv_conf: usize,
    /// Of the core module's entry in that array.
    pub core_srv_conf: usize,
    /// Of `server_name` in `ngx_http_core_srv_conf_t`.
    pub server_name: usize,
}

/// Set once in a worker whose nginx has HTTP, and read by the thread that watches it.
pub static HTTP_LAYOUT: OnceLock<ngx_evcore_http_layout_t> = OnceLock::new();

/// A client. Shows as the fields with which nginx ends a line of the error log.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Client {
    /// The connection's number.
    pub number: usize,
    address: Vec<u8>,
    server: Vec<u8>,
    request: Vec<u8>,
    subrequest: Vec<u8>,
    host: Vec<u8>,
}

impl Client {
    /// The client of the handler that was called with `event`.
    ///
    /// `variables` are values that the functions on the stack hold, the innermost's first. They
    /// lead to the request where the event has none of its own, as when one event of an HTTP/2
    /// connection runs many streams.
    pub fn find(memory: &Memory, event: usize, variables: &[usize]) -> Option<Client> {
        let log = memory.pointer(event + offset_of!(ngx_event_t, log));
        let variables = || variables.iter().copied().filter(|&value| is_address(value));
        let of_request = HTTP_LAYOUT.get().and_then(|http| {
            let context = log.and_then(|log| memory.pointer(log + offset_of!(ngx_log_t, data)));
            let field = |offset| memory.pointer(context? + offset);
            let logged = field(http.log_request).map(|main| {
                let is_part = |&current: &usize| memory.word(current + http.main) == Some(main);
                field(http.log_current_request).filter(is_part).unwrap_or(main)
            });
            let mut requests = logged.into_iter().chain(variables());
            requests.find_map(|request| Client::of_request(memory, http, request))
        });
        of_request
            .or_else(|| Client::of_event(memory, event, log?))
            .or_else(|| variables().find_map(|session| Client::of_session(memory, session)))
    }

    fn of_request(
        memory: &Memory,
        http: &ngx_evcore_http_layout_t,
        request: usize,
    ) -> Option<Client> {
        if memory.u32(request)? != HTTP {
            return None;
        }
        let main = memory.pointer(request + http.main)?;
        let connection = memory.pointer(request + SESSION_CONNECTION)?;

        // nginx clears this link just before it frees a request.
        let log = memory.pointer(connection + offset_of!(ngx_connection_t, log))?;
        let context = memory.pointer(log + offset_of!(ngx_log_t, data))?;
        if memory.word(context + http.log_request)? != main {
            return None;
        }

        let server = memory.pointer(memory.pointer(main + http.srv_conf)? + http.core_srv_conf)?;
        Some(Client {
            server: string(memory, server + http.server_name)?,
            request: string(memory, main + http.request_line)?,
            subrequest: if request == main {
                Vec::new()
            } else {
                string(memory, request + http.uri)?
            },
            host: string(memory, main + http.host)?,
            ..Client::of_connection(memory, connection)?
        })
    }

    /// For an event of a client's connection, or of the upstream connection of its session.
    fn of_event(memory: &Memory, event: usize, log: usize) -> Option<Client> {
        let number = memory.word(log + offset_of!(ngx_log_t, connection))?;
        let own = memory.pointer(event + offset_of!(ngx_event_t, data))?;
        let session = memory.pointer(own + offset_of!(ngx_connection_t, data));
        let peer = session.and_then(|session| memory.pointer(session + SESSION_CONNECTION));
        let is_the_logs = |&connection: &usize| {
            memory.word(connection + offset_of!(ngx_connection_t, log)) == Some(log)
        };
        let clients = [Some(own), peer].into_iter().flatten().filter(is_the_logs);
        clients
            .filter_map(|connection| Client::of_connection(memory, connection))
            .find(|client| client.number == number)
    }

    /// A stream or mail session starts inside the handler of its listener.
    fn of_session(memory: &Memory, session: usize) -> Option<Client> {
        let connection = memory.pointer(session + SESSION_CONNECTION)?;
        let is_one = matches!(memory.u32(session)?, STREAM | MAIL)
            && memory.word(connection + offset_of!(ngx_connection_t, data))? == session;
        Client::of_connection(memory, is_one.then_some(connection)?)
    }

    fn of_connection(memory: &Memory, connection: usize) -> Option<Client> {
        // A closed connection still points at its address, which has been freed.
        if memory.u32(connection + offset_of!(ngx_connection_t, fd))? as i32 == -1 {
            return None;
        }
        let listening = memory.pointer(connection + offset_of!(ngx_connection_t, listening))?;
        let client = Client {
            number: memory.word(connection + offset_of!(ngx_connection_t, number))?,
            address: string(memory, connection + offset_of!(ngx_connection_t, addr_text))?,
            server: string(memory, listening + offset_of!(ngx_listening_t, addr_text))?,
            ..Client::default()
        };
        // A listener's own connection has no address.
        (!client.address.is_empty()).then_some(client)
    }
}

/// As much of an `ngx_str_t` as can be shown, and a byte more to tell that it was cut.
fn string(memory: &Memory, address: usize) -> Option<Vec<u8>> {
    let len = memory.word(address + offset_of!(ngx_str_t, len))?;
    memory.bytes(memory.word(address + offset_of!(ngx_str_t, data))?, len.min(REQUEST_LIMIT + 1))
}

impl Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (address, server) = (Text(&self.address), Text(&self.server));
        write!(f, ", client: {address:.FIELD_LIMIT$}, server: {server:.FIELD_LIMIT$}")?;
        let quoted = [
            ("request", &self.request, REQUEST_LIMIT),
            ("subrequest", &self.subrequest, FIELD_LIMIT),
            ("host", &self.host, FIELD_LIMIT),
        ];
        let mut present = quoted.into_iter().filter(|(_, value, _)| !value.is_empty());
        present
            .try_for_each(|(name, value, limit)| write!(f, ", {name}: \"{:.limit$}\"", Text(value)))
    }
}
