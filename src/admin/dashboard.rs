//! Serves the dashboard at `/`. The page contains no data, and fetches all that it shows from `/api/*`.

use axum::Router;
use axum::routing::get;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};

/// The page loads nothing from other origins and never inserts text as HTML. No other site may put it in a frame.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("dashboard/style.css")),
    ("/main.js", SCRIPT, include_str!("dashboard/main.js")),
    ("/actions.js", SCRIPT, include_str!("dashboard/actions.js")),
    ("/api.js", SCRIPT, include_str!("dashboard/api.js")),
    ("/gpus.js", SCRIPT, include_str!("dashboard/gpus.js")),
    ("/output.js", SCRIPT, include_str!("dashboard/output.js")),
    ("/parts.js", SCRIPT, include_str!("dashboard/parts.js")),
    ("/records.js", SCRIPT, include_str!("dashboard/records.js")),
    ("/upstreams.js", SCRIPT, include_str!("dashboard/upstreams.js")),
];

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
