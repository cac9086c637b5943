/* Streams a chat's events: cc examples/chat.c $(asyncllm c-flags) -o chat && ./chat */
#include <asyncllm.h>
#include <stdio.h>

static int print_event(const char *event, void *file) { return fprintf(file, "%s\n", event) < 0; }

int main(void) {
    const char *chat = "{\"messages\": [{\"role\": \"user\", \"content\": \"What is the capital of France?\"}],"
                       " \"temperature\": 0, \"max_tokens\": 32, \"stream\": true}";
    asyncllm_engine engine;
    asyncllm_status status = asyncllm_open("{\"model\": \"HuggingFaceTB/SmolLM2-135M-Instruct\"}", &engine);
    if (status == ASYNCLLM_OK) status = asyncllm_call(engine, ASYNCLLM_CHAT, chat, print_event, stdout, NULL);
    if (status != ASYNCLLM_OK) fprintf(stderr, "%s\n", asyncllm_last_error());
    asyncllm_close(engine);
    return status;
}
