/* asyncllm's C API: the engine inside your process, spoken to in the JSON of its HTTP routes.
 *
 *     cc app.c $(asyncllm c-flags)
 *
 * Any thread may call any function at any time. The library installs no signal handler, and reports every failure as a
 * status. Strings are UTF-8, and those that you pass may be freed as soon as the call returns.
 */
#ifndef ASYNCLLM_H
#define ASYNCLLM_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* It goes up when something is added here. Nothing is ever removed or changed. */
#define ASYNCLLM_API_VERSION 1

#define ASYNCLLM_COMPLETIONS "/v1/completions"
#define ASYNCLLM_CHAT "/v1/chat/completions"
#define ASYNCLLM_EMBEDDINGS "/v1/embeddings"
#define ASYNCLLM_RERANK "/v1/rerank"

#define ASYNCLLM_FOREVER (-1)

typedef enum {
    ASYNCLLM_OK = 0,
    ASYNCLLM_INVALID = 1,   /* a null pointer, bad JSON, or a request that the model can't take */
    ASYNCLLM_CLOSED = 2,    /* the handle is not open, or its engine was closed or has failed */
    ASYNCLLM_STARTUP = 3,   /* Python, the model, the device or a store can't be used */
    ASYNCLLM_TIMEOUT = 4,   /* the request has not ended, so wait for it again */
    ASYNCLLM_CANCELLED = 5,
    ASYNCLLM_BUSY = 6,      /* the queue is full, so try again later */
    ASYNCLLM_FAILED = 7     /* this call failed, and the engine goes on */
} asyncllm_status;

/* A handle is a number that is never used twice, so a stale one is only an error. Zero is no handle. */
typedef struct { uint64_t id; } asyncllm_engine;
typedef struct { uint64_t id; } asyncllm_request;

/* Gets the JSON of one event of a stream, which is valid until it returns. Return 0 to go on, or anything else to
 * cancel the request. It runs on the thread that waits, and may take its time or call this library. */
typedef int (*asyncllm_callback)(const char *event, void *user_data);

/* The release, such as "0.1.0", and the ASYNCLLM_API_VERSION that the library was built with. */
const char *asyncllm_version(void);
int asyncllm_api_version(void);

/* Why this thread's last call failed, or "" if it did not. It is valid until this thread's next call. */
const char *asyncllm_last_error(void);

/* Loads a model. `settings` is a JSON object of the engine's settings, such as {"model": "...", "kv_store": "..."}. */
asyncllm_status asyncllm_open(const char *settings, asyncllm_engine *engine);

/* Ends the engine's requests, flushes its stores and frees its model. `exit` does this for those that are open. */
asyncllm_status asyncllm_close(asyncllm_engine engine);

/* Starts a request, and returns at once. `route` is the path of a POST route, and `body` its JSON. */
asyncllm_status asyncllm_submit(asyncllm_engine engine, const char *route, const char *body, asyncllm_request *request);

/* Waits for a request to end, for up to `timeout_ms`, or ASYNCLLM_FOREVER. Any status but ASYNCLLM_TIMEOUT ends the
 * handle, so each request must be waited for, even a cancelled one.
 *
 * With ASYNCLLM_OK, `*response` is the JSON of the response, and must be given to asyncllm_free. Otherwise it is null.
 * If the body has "stream": true, `callback` gets each event, and the response is an array of those that no callback
 * got. `callback` and `response` may be null. */
asyncllm_status asyncllm_wait(asyncllm_request request, int64_t timeout_ms, asyncllm_callback callback, void *user_data,
                              char **response);

/* Aborts a request. Its wait then returns ASYNCLLM_CANCELLED, unless it had already ended. */
asyncllm_status asyncllm_cancel(asyncllm_request request);

/* asyncllm_submit, and then asyncllm_wait with no time limit. */
asyncllm_status asyncllm_call(asyncllm_engine engine, const char *route, const char *body, asyncllm_callback callback,
                              void *user_data, char **response);

/* Frees a response. Null is ignored. */
void asyncllm_free(char *response);

#ifdef __cplusplus
}
#endif

#endif
