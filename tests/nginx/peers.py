"""The other ends of nginx's connections, each driven step by step by its test."""

import contextlib
import dataclasses
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import h2.connection
import h2.events
import h2.settings
from aioquic.h3.connection import H3Connection
from aioquic.h3.events import HeadersReceived
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection
from aioquic.quic.events import ConnectionTerminated, StreamReset
from aioquic.quic.logger import QuicLogger
from aioquic.quic.packet import push_quic_transport_parameters

from harness import PATIENCE, free_port, tls_client

REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
UDP_SEGMENT = 103


class Upstream:
    def __init__(self):
        self.port = free_port()
        self.listener = socket.create_server(("127.0.0.1", self.port), backlog=4096)
        self.listener.settimeout(PATIENCE)
        self.accepted = []

    def accept(self, request=True):
        connection = self.listener.accept()[0]
        connection.settimeout(PATIENCE)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.accepted.append(connection)
        if request:
            connection.recv(4096)
        return connection

    def close(self):
        for connection in [self.listener, *self.accepted]:
            connection.close()


def udp_socket():
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("127.0.0.1", 0))
    udp.settimeout(PATIENCE)
    return udp


@contextlib.contextmanager
def repeating(*steps):
    """Repeats each step in a thread of its own while the block lasts. Gives the list of their results."""
    done, end, results = threading.Event(), time.monotonic() + 3 * PATIENCE, []

    def repeat(step):
        while not done.is_set() and time.monotonic() < end:
            results.append(step())

    with ThreadPoolExecutor(len(steps)) as pool:
        futures = [pool.submit(repeat, step) for step in steps]
        try:
            yield results
        finally:
            done.set()
    for future in futures:
        future.result()


@contextlib.contextmanager
def udp_flood(port):
    with udp_socket() as udp:
        # Segmentation offload sends 64 datagrams a call, which no worker can keep up with.
        udp.setsockopt(socket.SOL_UDP, UDP_SEGMENT, 32)
        with repeating(lambda: udp.sendto(bytes(32 * 64), ("127.0.0.1", port))):
            yield


def begin_handshake(connection):
    """Sends a ClientHello and returns. do_handshake() does the rest."""
    client = tls_client(connection, do_handshake_on_connect=False)
    client.setblocking(False)
    with contextlib.suppress(ssl.SSLWantReadError):
        client.do_handshake()
    client.settimeout(PATIENCE)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return client


def seconds_until_closed(connection):
    start = time.monotonic()
    try:
        while connection.recv(65536):
            pass
    except ConnectionError:
        pass
    return time.monotonic() - start


def request_headers(path, method):
    return [(b":method", method), (b":scheme", b"https"), (b":authority", b"localhost"), (b":path", path.encode())]


class Http2:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()

    def open_windows(self):
        self.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 1 << 30})
        self.h2.increment_flow_control_window(1 << 30)

    def request(self, path, method=b"GET", headers=()):
        self.stream = self.h2.get_next_available_stream_id()
        self.h2.send_headers(self.stream, [*request_headers(path, method), *headers], end_stream=method == b"GET")
        self.socket.sendall(self.h2.data_to_send())

    def send(self, data, end=False):
        self.h2.send_data(self.stream, data, end_stream=end)
        self.socket.sendall(self.h2.data_to_send())

    def status(self):
        """0 if the stream or the connection ends without a response."""
        while data := self.socket.recv(65536):
            for event in self.h2.receive_data(data):
                if isinstance(event, h2.events.ResponseReceived):
                    return int(dict(event.headers)[b":status"])
                if isinstance(event, (h2.events.StreamReset, h2.events.ConnectionTerminated)):
                    return 0
        return 0

    def body(self):
        """The whole body of the response to the last request."""
        parts = []
        while data := self.socket.recv(1 << 20):
            for event in self.h2.receive_data(data):
                if isinstance(event, h2.events.DataReceived):
                    parts.append(event.data)
                if isinstance(event, h2.events.StreamEnded):
                    return b"".join(parts)
                if isinstance(event, h2.events.StreamReset):
                    raise ConnectionResetError("the stream was reset")
        raise ConnectionResetError("the response was cut short")


class Http3:
    """It retransmits nothing, so what a test sends once is all that nginx gets."""

    def __init__(self, port, max_ack_delay=25):
        self.address, self.socket = ("127.0.0.1", port), udp_socket()
        configuration = QuicConfiguration(alpn_protocols=["h3"], verify_mode=ssl.CERT_NONE, server_name="localhost")
        self.logger = configuration.quic_logger = QuicLogger()
        self.quic = QuicConnection(configuration=configuration)

        # aioquic has no setting for it.
        def push_parameters(buffer, parameters):
            push_quic_transport_parameters(buffer, dataclasses.replace(parameters, max_ack_delay=max_ack_delay))

        with mock.patch("aioquic.quic.connection.push_quic_transport_parameters", push_parameters):
            self.quic.connect(self.address, time.monotonic())
        self.quic._loss._pacer.next_send_time = lambda now: None
        self.h3 = H3Connection(self.quic)
        self.response = None
        while not self.quic._handshake_confirmed:
            self.exchange(0.05)
        while self.exchange(0.3):
            pass

    def flush(self, ack_now=False):
        # aioquic holds an acknowledgement back for a millisecond.
        time.sleep(0.003 if ack_now else 0)
        for data, _ in self.quic.datagrams_to_send(time.monotonic()):
            self.socket.sendto(data, self.address)

    def receive(self, seconds):
        """Takes one datagram and acknowledges nothing. False if none came."""
        self.socket.settimeout(seconds)
        try:
            self.quic.receive_datagram(self.socket.recv(65536), self.address, time.monotonic())
        except TimeoutError:
            return False
        while event := self.quic.next_event():
            if isinstance(event, (ConnectionTerminated, StreamReset)):
                self.response = self.response or 0
            for message in self.h3.handle_event(event):
                if isinstance(message, HeadersReceived):
                    self.response = int(dict(message.headers)[b":status"])
        return True

    def pings(self):
        events = self.logger.to_dict()["traces"][0]["events"]
        received = [event["data"] for event in events if event["name"].endswith("packet_received")]
        return sum(frame["frame_type"] == "ping" for packet in received for frame in packet["frames"])

    def exchange(self, seconds):
        self.flush(ack_now=True)
        return self.receive(seconds)

    def request(self, path, method=b"GET"):
        self.stream, self.response = self.quic.get_next_available_stream_id(), None
        self.h3.send_headers(self.stream, request_headers(path, method), end_stream=method == b"GET")
        self.flush(ack_now=True)

    def send(self, data, end=False):
        self.h3.send_data(self.stream, data, end_stream=end)
        self.flush(ack_now=True)

    def status(self, seconds=3):
        end = time.monotonic() + seconds
        while self.response is None and time.monotonic() < end:
            self.exchange(0.05)
        return self.response or 0
