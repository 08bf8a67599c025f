//! The admin listener's connections. There is a bound on them that cannot lock out a probe.

use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use super::routes::{DRAINED, Router};
use proxy::net;

const MOST_CONNECTIONS: usize = 64;
/// Longer than common scrape intervals, so that Prometheus keeps its connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(130);

/// In the order in which connections make room for a new one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Activity {
    Idle,
    Busy,
    AwaitingDrain,
}

pub async fn serve(listener: TcpListener, router: Router) {
    let mut open: Vec<(JoinHandle<()>, Rc<Cell<Activity>>)> = Vec::new();
    loop {
        let stream = net::accept(&listener).await;
        open.retain(|(task, _)| !task.is_finished());
        if open.len() >= MOST_CONNECTIONS
            && let Some(oldest) = (0..open.len()).min_by_key(|position| open[*position].1.get())
        {
            open.remove(oldest).0.abort();
        }
        let activity = Rc::new(Cell::new(Activity::Idle));
        let task =
            tokio::task::spawn_local(serve_one(stream, router.clone(), Rc::clone(&activity)));
        open.push((task, activity));
        // Lets the one that made room close, before another descriptor is taken.
        tokio::task::yield_now().await;
    }
}

async fn serve_one(stream: TcpStream, router: Router, activity: Rc<Cell<Activity>>) {
    let service = hyper::service::service_fn(|request: http::Request<_>| {
        activity.set(if request.uri().path() == DRAINED {
            Activity::AwaitingDrain
        } else {
            Activity::Busy
        });
        let router = router.clone();
        let activity = Rc::clone(&activity);
        async move {
            let reply = router.route(request.into_parts().0).await;
            activity.set(Activity::Idle);
            Ok::<_, Infallible>(reply)
        }
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(64 * 1024);
    // The kernel closes it if the peer takes none of a reply for this long.
    #[cfg(target_os = "linux")]
    {
        _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(Duration::from_secs(30)));
    }
    _ = builder.serve_connection(TokioIo::new(stream), service).await;
}
