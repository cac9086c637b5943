// Starts Swagger UI.

// A proxy may serve us under a prefix that the server was not told of. The page's own address always has it.
const server = new URL(".", location).href.slice(0, -1);
const spec = await (await fetch("openapi.json")).json();

/** No fixed example can name a stored response, so the routes that need one get the id of the latest. */
function offerResponseId(response) {
  if (response.obj?.object === "response" && response.obj.output) {
    for (const method of ["get", "delete"]) {
      ui.specActions.changeParam(["/v1/responses/{response_id}", method], "response_id", "path", response.obj.id);
    }
  }
  return response;
}

const ui = SwaggerUIBundle({
  dom_id: "#swagger",
  spec: { ...spec, servers: [{ url: server }] },
  deepLinking: true,
  tryItOutEnabled: true,
  displayRequestDuration: true,
  defaultModelExpandDepth: 2, // deep enough to show each field's description
  defaultModelsExpandDepth: 0,
  validatorUrl: null, // it would send the document to another site
  responseInterceptor: offerResponseId,
});
