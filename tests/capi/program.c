/* A plain C program on the C API: program SETTINGS FIRST_BODY SECOND_BODY ENDLESS_BODY.
 *
 * It checks statuses itself, and prints a line of a label and JSON for each thing that test_program.py compares. */
#define _POSIX_C_SOURCE 200809L
#include <asyncllm.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) check(condition, __LINE__)
#define EXPECT(call, status) CHECK((call) == ASYNCLLM_##status && !*asyncllm_last_error() == !ASYNCLLM_##status)
#define SIGNALS 32

static asyncllm_engine engine;
static const char *endless;

static void check(int holds, int line) {
    if (holds) return;
    fprintf(stderr, "line %d does not hold; the last error is: %s\n", line, asyncllm_last_error());
    _exit(1);
}

static int print_event(const char *event, void *label) { return printf("%s %s\n", (char *)label, event) < 0; }

static void print_response(const char *label, const char *route, const char *body) {
    char *response;
    EXPECT(asyncllm_call(engine, route, body, NULL, NULL, &response), OK);
    printf("%s %s\n", label, response);
    asyncllm_free(response);
}

static void *stream(void *label_and_body) {
    char **own = label_and_body;
    EXPECT(asyncllm_call(engine, ASYNCLLM_COMPLETIONS, own[1], print_event, own[0], NULL), OK);
    return NULL;
}

static int cancel_own(const char *event, void *request) {
    (void)event;
    EXPECT(asyncllm_cancel(*(asyncllm_request *)request), OK);
    return 0;
}

static int refuse(const char *event, void *calls) { return (void)event, ++*(int *)calls; }

static int close_engine(const char *event, void *is_closed) {
    (void)event;
    if (!(*(int *)is_closed)++) EXPECT(asyncllm_close(engine), OK);
    return 0;
}

static void stream_twice_and_cancel(char **first, char **second) {
    pthread_t threads[2];
    asyncllm_request request;
    char *response = first[0];
    int calls = 0;
    EXPECT(asyncllm_submit(engine, ASYNCLLM_COMPLETIONS, endless, &request), OK);
    CHECK(!pthread_create(threads, NULL, stream, first) && !pthread_create(threads + 1, NULL, stream, second));
    EXPECT(asyncllm_wait(request, 1, NULL, NULL, &response), TIMEOUT);
    CHECK(response == NULL);
    EXPECT(asyncllm_wait(request, ASYNCLLM_FOREVER, cancel_own, &request, NULL), CANCELLED);
    EXPECT(asyncllm_wait(request, 0, NULL, NULL, NULL), CLOSED);
    EXPECT(asyncllm_cancel(request), CLOSED);
    EXPECT(asyncllm_call(engine, ASYNCLLM_COMPLETIONS, endless, refuse, &calls, NULL), CANCELLED);
    CHECK(calls == 1 && !pthread_join(threads[0], NULL) && !pthread_join(threads[1], NULL));
}

static void misuse_before_opening(const char *settings) {
    const asyncllm_engine none = {0};
    EXPECT(asyncllm_close(none), CLOSED);
    EXPECT(asyncllm_open(NULL, &engine), INVALID);
    EXPECT(asyncllm_open(settings, NULL), INVALID);
    EXPECT(asyncllm_open("{\"model\": ", &engine), INVALID);
    EXPECT(asyncllm_open("{\"model\": \"\xff\"}", &engine), INVALID);
    EXPECT(asyncllm_open("{}", &engine), INVALID);
    EXPECT(asyncllm_open("{\"model\": \"/\", \"colour\": 1}", &engine), INVALID);
    CHECK(strstr(asyncllm_last_error(), "colour") != NULL);
    EXPECT(asyncllm_open("{\"model\": \"/no/such/f\xc3\xb6lder\"}", &engine), STARTUP);
    CHECK(strstr(asyncllm_last_error(), "f\xc3\xb6lder") != NULL && engine.id == 0);
}

static int dawdle(const char *event, void *calls) {
    const struct timespec pause = {0, 5000000};
    return (void)event, ++*(int *)calls, nanosleep(&pause, NULL);
}

/* Once a later request has ended, events of the first are waiting. A time limit must hold all the same. */
static void wait_with_a_slow_callback(const char *body) {
    asyncllm_request request;
    int calls = 0;
    EXPECT(asyncllm_submit(engine, ASYNCLLM_COMPLETIONS, body, &request), OK);
    EXPECT(asyncllm_call(engine, ASYNCLLM_COMPLETIONS, body, NULL, NULL, NULL), OK);
    EXPECT(asyncllm_wait(request, 1, dawdle, &calls, NULL), TIMEOUT);
    CHECK(calls == 1);
    EXPECT(asyncllm_wait(request, ASYNCLLM_FOREVER, NULL, NULL, NULL), OK);
}

/* As servers do. The signal would end the process if one of the engine's threads took it. */
static void wait_for_a_signal(void) {
    sigset_t wanted;
    int number;
    CHECK(!sigemptyset(&wanted) && !sigaddset(&wanted, SIGTERM) && !pthread_sigmask(SIG_BLOCK, &wanted, NULL));
    CHECK(!kill(getpid(), SIGTERM) && !sigwait(&wanted, &number) && number == SIGTERM);
}

static void misuse(void) {
    const asyncllm_request confused = {engine.id};
    asyncllm_request request;
    pid_t child;
    int status;
    EXPECT(asyncllm_submit(engine, NULL, "{}", &request), INVALID);
    EXPECT(asyncllm_submit(engine, ASYNCLLM_CHAT, NULL, &request), INVALID);
    EXPECT(asyncllm_submit(engine, ASYNCLLM_CHAT, "{}", NULL), INVALID);
    EXPECT(asyncllm_call(engine, ASYNCLLM_CHAT, "{\"messages\": [", NULL, NULL, NULL), INVALID);
    EXPECT(asyncllm_call(engine, ASYNCLLM_COMPLETIONS, "{\"prompt\": \"\xff\"}", NULL, NULL, NULL), INVALID);
    EXPECT(asyncllm_call(engine, "\xff", "{}", NULL, NULL, NULL), INVALID);
    EXPECT(asyncllm_call(engine, ASYNCLLM_RERANK, "{\"query\": \"a\", \"documents\": \"b\"}", NULL, NULL, NULL), INVALID);
    CHECK(strstr(asyncllm_last_error(), "no score head") != NULL);
    EXPECT(asyncllm_wait(confused, 0, NULL, NULL, NULL), CLOSED);
    asyncllm_free(NULL);
    if ((child = fork()) == 0) _exit(asyncllm_call(engine, ASYNCLLM_CHAT, "{}", NULL, NULL, NULL));
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == ASYNCLLM_CLOSED);
}

int main(int count, char **arguments) {
    char *first[] = {"first", arguments[2]}, *second[] = {"second", arguments[3]};
    struct sigaction before[SIGNALS], after;
    asyncllm_request request;
    int number, is_closed = 0;
    CHECK(count == 5 && asyncllm_api_version() == ASYNCLLM_API_VERSION);
    endless = arguments[4];
    printf("version \"%s\"\n", asyncllm_version());
    for (number = 1; number < SIGNALS; ++number) sigaction(number, NULL, before + number);

    misuse_before_opening(arguments[1]);
    EXPECT(asyncllm_open(arguments[1], &engine), OK);
    stream_twice_and_cancel(first, second);
    print_response("chat", ASYNCLLM_CHAT,
                   "{\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}], \"max_tokens\": 8, \"temperature\": 0}");
    print_response("embedding", ASYNCLLM_EMBEDDINGS, "{\"input\": \"Hi\"}");
    print_response("regex", ASYNCLLM_COMPLETIONS,
                   "{\"prompt\": \"Hi\", \"structured_outputs\": {\"regex\": \"(ab){2}\"}}");
    wait_with_a_slow_callback(second[1]);
    wait_for_a_signal();
    misuse();
    EXPECT(asyncllm_call(engine, ASYNCLLM_COMPLETIONS, endless, close_engine, &is_closed, NULL), CLOSED);
    EXPECT(asyncllm_close(engine), CLOSED);
    EXPECT(asyncllm_submit(engine, ASYNCLLM_COMPLETIONS, first[1], &request), CLOSED);

    EXPECT(asyncllm_open(arguments[1], &engine), OK);
    print_response("reopened", ASYNCLLM_COMPLETIONS, first[1]);
    for (number = 1; number < SIGNALS; ++number)
        CHECK(!sigaction(number, NULL, &after) && after.sa_handler == before[number].sa_handler);
    CHECK(!strcmp(setlocale(LC_CTYPE, NULL), "C"));
    /* It ends with an engine open, and a request running. */
    EXPECT(asyncllm_submit(engine, ASYNCLLM_COMPLETIONS, endless, &request), OK);
    return 0;
}
